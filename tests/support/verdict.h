/* Asks comm-status about a test's job. */
#ifndef TESTS_SUPPORT_VERDICT_H
#define TESTS_SUPPORT_VERDICT_H

/* Asks by way of the process of `rank` until the JSON has this kind and these words, and returns
 * it. It fails the rank if that does not come about. */
const char *verdict_await(int rank, const char *kind, const char *words);

#endif
