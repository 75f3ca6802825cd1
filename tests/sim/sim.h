/* A simulated machine with several GPUs: a strict stand-in for libcuda.so.1.
 *
 * Put its directory on LD_LIBRARY_PATH. It runs the kernels' own source on CPU threads, and ends
 * the process with a line that starts "sim:" at anything that CUDA forbids or that only works when
 * all ranks share one GPU. Settings, read by cuInit:
 *
 *   SIM_DEVICES          how many (4); CUDA_VISIBLE_DEVICES picks and reorders them by number
 *   SIM_MULTIPROCESSORS  of each device (4); a block waits until one has room for it
 *   SIM_SHARE            how many of those this process gets, and why: green:N, a green context;
 *                        mps:N, a share of MPS; left:N, all that others leave, which no call tells
 *   SIM_DRIVER           the CUDA version that the driver is for (13000)
 *   SIM_TRAITS           any of two-addresses: kernels reach registered host memory at an address
 * of their own, as under WSL; no-virtual-memory: as on some virtual GPUs; hidden-imports: the
 * memory of a GPU that is not visible can be imported; synchronous-mapping: granting access and
 * unmapping wait for all devices; other-architecture: no module has code for the devices
 *   SIM_PEER_ACCESS      full (default); partial: within pairs; one-way: to higher numbers; none;
 *                        broken: reported, but writes vanish and reads give ones; unreadable: only
 *                        the reads do; or a matrix of y, n, b and u with a row for each accessing
 *                        device, such as yyb,yyn,nyy
 *   SIM_STRESS           all, or any of tear: a 16-byte access is two, with a pause between;
 *                        late: bulk stores that leave the device arrive only at a fence;
 *                        jitter: blocks start late and threads run in random order;
 *                        poison: fresh device and shared memory is not zero
 *   SIM_RACK_HOSTS       how many hosts NVLink joins in each rack. The number in COMM_HOST_ID is
 * then this process's host. With 0, the default, the machine is like an H100 server: CUDA reports
 * fabric handles and refuses to allocate with them, and NVML's fabric state is complete with a
 * cluster UUID of zero SIM_CLIQUE           this process's clique in its rack (0) SIM_IMEX_CHANNEL
 * the one that this process may use (0) SIM_FABRIC_FAULTS    any of no-channel: allocations and
 * imports are not permitted; no-daemon: exports and imports fail; no-attribute: CUDA has no fabric
 * handles; pending: NVML's state is in progress; broken: writes to other hosts vanish
 * SIM_FAIL_ALLOCATION the call that acquires the Nth resource runs out of memory
 *
 * SIM_MULTICAST is read at every call. Without it there are no multicast objects, as without an
 * NVSwitch. It is "on", or a list of faults:
 *
 * - refused: the attribute is set, but the calls give CUDA_ERROR_NOT_SUPPORTED
 * - no-add, crash: adding a device runs out of memory, or kills the process
 * - illegal-bind, illegal-map: CUDA_ERROR_ILLEGAL_STATE, as with a broken Fabric Manager
 * - not-ready:N: the process's first N binds give CUDA_ERROR_SYSTEM_NOT_READY
 * - taken:N: others hold N of the 128 multicast slots
 * - granule:N: the least granularity is N MiB, and not 2
 *
 * The same file is the stand-in for libnvidia-ml.so.1, which tells only of the fabric.
 *
 * Tests find the functions below with dlsym. */
#ifndef COMM_TESTS_SIM_H
#define COMM_TESTS_SIM_H

/* Sets SIM_FAIL_ALLOCATION, counted from now; 0 for none. Gives what was left of the last count. */
long sim_fail_allocation(long nth);

/* Counts this process's allocations, mappings, registrations, streams, events and graphs, and
 * what the driver has lost by unloading modules. */
long sim_live_resources(void);

/* The first counts the multicast objects to which this process has bound memory, and the second
 * the multimem instructions that its kernels have run. */
long sim_multicast_objects(void);
long sim_multimem_accesses(void);

/* Counts the thread blocks that hold a place on this process's devices. */
long sim_running_blocks(void);

/* From its next kernel on, this process has the fault "broken" of SIM_FABRIC_FAULTS. */
void sim_cut_nvlinks_to_other_hosts(void);

/* Lets the calling thread touch device memory, as a NIC may. */
void sim_act_as_device(void);
int sim_is_device_memory(const void *at);

#endif
