/* Lets a rank change the network that the test made for it. */
#ifndef TESTS_SUPPORT_SHELL_H
#define TESTS_SUPPORT_SHELL_H

#include "rank.h"
#include <stdlib.h>

#define SHELL(command) CHECK_THAT(system(command) == 0, "failed: %s", command)

#endif
