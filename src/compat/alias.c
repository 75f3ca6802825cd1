/* Makes the loader know the drop-in as libnccl.so as well as libnccl.so.2. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* The loader knows a library by one name. So an empty library has the other name and depends on the
 * drop-in. It is not found by $ORIGIN, which is the sanitizer's folder in a program that has one.
 */
__attribute__((constructor)) static void answer_to_both_names(void) {
    static const char alias[] = "libnccl.so";
    Dl_info own;
    if (!dladdr(alias, &own)) return;
    int folder_length = (int)(basename(own.dli_fname) - own.dli_fname);
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s%s", folder_length, own.dli_fname, alias);
    if (!dlopen(path, RTLD_LAZY)) dlerror();
}
