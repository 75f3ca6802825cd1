/* Reads NCCL's configuration files: lines of NAME=value, as editors and shell habits leave them. */
#ifndef COMM_BASE_NCCL_FILES_H
#define COMM_BASE_NCCL_FILES_H

/* Adds the files' variables to the environment, whose own values win. It acts once in a process. */
void nccl_files_read(void);

#endif
