#include "device/ranges.h"

#ifdef KERNEL_IMAGES
#include <nvtx3/nvToolsExt.h>

void ranges_begin(const char *name) { nvtxRangePushA(name); }
void ranges_end(void) { nvtxRangePop(); }
#else
void ranges_begin(const char *name) { (void)name; }
void ranges_end(void) {}
#endif
