/* The batch job that this process belongs to, as its scheduler's environment variables name it. */
#ifndef COMM_CONTROL_RENDEZVOUS_BATCH_JOB_H
#define COMM_CONTROL_RENDEZVOUS_BATCH_JOB_H

enum { BATCH_JOB_NAME_BYTES = 96 };

/* Writes a name such as "Slurm job 100", which is the same for all processes of the job. It is
 * empty outside a job, and also where a launcher such as ssh has dropped the variables. */
void batch_job_name(char name[BATCH_JOB_NAME_BYTES]);

#endif
