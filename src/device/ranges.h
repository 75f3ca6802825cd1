/* NVTX ranges, by which profilers show a thread's calls. A build without CUDA has none. */
#ifndef COMM_DEVICE_RANGES_H
#define COMM_DEVICE_RANGES_H

void ranges_begin(const char *name);
void ranges_end(void);

#endif
