/* A user's program, for install_test.sh to build against an installation. */
#include <comm.h>
#include <stdio.h>

int main(void) {
    comm_t comms[2];
    int values[2] = {20, 22};
    int failed = comm_init_all(comms, 2, NULL) || comm_group_start();
    for (int i = 0; i < 2 && !failed; i++)
        failed = comm_all_reduce(&values[i], &values[i], 1, COMM_INT32, COMM_SUM, comms[i], NULL);
    if (failed || comm_group_end() || comm_destroy(comms[0]) || comm_destroy(comms[1])) return 1;
    printf("%d %d\n", values[0], values[1]);
    return 0;
}
