#include "block.h"
#include <algorithm>
#include <cstdarg>
#include <cstring>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

// Saves the registers that a call preserves. swapcontext would add a system call to each switch.
extern "C" void sim_switch_stacks(void **save, void *resume);
asm(".pushsection .text; .hidden sim_switch_stacks; .globl sim_switch_stacks; sim_switch_stacks:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret; .popsection");

namespace sim {

namespace {

// Not a power of two, which would put the top of every stack in the same cache sets.
constexpr size_t STACK_BYTES = 32 * 1024 + 320;
constexpr size_t STACKS_OFFSET = ARGUMENTS_OFFSET + MAX_ARGUMENT_BYTES;
constexpr int SAVED_REGISTERS = 6;
// In a long wait. Kernels look for an abort only every few dozen rounds, which must stay prompt.
constexpr unsigned ROUNDS_PER_PAUSE = 4, EARLY_ROUNDS = 16;

// Threads that wait for each other.
struct Meeting {
    std::vector<Fibre *> arrived;
    uint32_t purpose; // a barrier's thread count, or a warp's operation
};

// Each worker thread keeps one for all the blocks that it runs.
struct Scheduler : Block {
    Fibre fibres[MAX_THREADS];
    Fibre *queue[MAX_THREADS];
    uint32_t head, tail, running, round;
    Meeting barriers[BARRIERS], warps[MAX_THREADS / WARP_THREADS];
    void *worker_stack_pointer;
};

static_assert(sizeof(Scheduler) <= ARGUMENTS_OFFSET &&
              STACKS_OFFSET + MAX_THREADS * STACK_BYTES <= ARENA_BYTES);

thread_local Scheduler *worker_scheduler;

Scheduler &scheduler() { return *reinterpret_cast<Scheduler *>(current_arena()); }

char *in_arena(Scheduler &self, size_t offset) { return reinterpret_cast<char *>(&self) + offset; }

void make_ready(Scheduler &self, Fibre *fibre) { self.queue[self.tail++ % MAX_THREADS] = fibre; }

void run_next(Scheduler &self) {
    Fibre *from = self.fibre;
    if (self.running == 0)
        return sim_switch_stacks(&from->stack_pointer, self.worker_stack_pointer);
    if (self.head == self.tail)
        fail_in_kernel("%u threads wait at barriers or warp operations that the others never reach",
                       self.running);
    self.fibre = self.queue[self.head++ % MAX_THREADS];
    __builtin_prefetch(self.queue[self.head % MAX_THREADS]->stack_pointer);
    if (self.fibre != from) sim_switch_stacks(&from->stack_pointer, self.fibre->stack_pointer);
}

void fibre_main() {
    Scheduler &self = scheduler();
    self.launch->kernel->run(in_arena(self, ARGUMENTS_OFFSET));
    if (--self.running == 0) system_fence();
    run_next(self);
}

// The last of `count` threads to arrive calls `conclude`, which gives each its value.
template <typename Conclusion>
uint64_t meet(Meeting &meeting, uint32_t purpose, size_t count, uint64_t value,
              Conclusion conclude) {
    Scheduler &self = scheduler();
    Fibre *fibre = self.fibre;
    if (!meeting.arrived.empty() && meeting.purpose != purpose)
        fail_in_kernel("threads disagree on a barrier's count or on a warp operation");
    meeting.purpose = purpose;
    fibre->value = value;
    meeting.arrived.push_back(fibre);
    if (meeting.arrived.size() == count) {
        conclude(meeting.arrived);
        if (machine.jitter)
            std::shuffle(meeting.arrived.begin(), meeting.arrived.end(), self.random);
        for (Fibre *member : meeting.arrived) make_ready(self, member);
        meeting.arrived.clear();
    }
    run_next(self);
    return fibre->value;
}

// Finds this library's constants and this thread's copy of its thread-local variables.
int find_own_memory(dl_phdr_info *library, size_t, void *) {
    Span image{library->dlpi_addr, 0}, locals{uintptr_t(library->dlpi_tls_data), 0};
    for (const auto *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum;
         part++) {
        if (part->p_type == PT_LOAD) image.bytes = part->p_vaddr + part->p_memsz;
        if (part->p_type == PT_TLS) locals.bytes = part->p_memsz;
    }
    if (!image.holds((void *)fibre_main)) return 0;
    worker_scheduler->constants = image;
    worker_scheduler->shared = locals;
    return 1;
}

void create_scheduler() {
    char *arena = reserve_addresses(ARENA_BYTES, ARENA_BYTES);
    if (mprotect(arena, ARENA_BYTES, PROT_READ | PROT_WRITE)) fail("cannot map stacks: %m");
    madvise(arena, ARENA_BYTES, MADV_NOHUGEPAGE);
    Scheduler &self = *(worker_scheduler = new (arena) Scheduler());
    self.random.seed(now_ns());
    std::fill_n(self.queue, MAX_THREADS, &self.fibres[0]);
    dl_iterate_phdr(find_own_memory, nullptr);
}

// Shared memory is all the thread-local storage. Of the rest, a worker only needs its scheduler
// back.
void poison_shared_memory(Scheduler &self) {
    memset((void *)self.shared.start, POISON_BYTE, self.shared.bytes);
    asm volatile("" ::: "memory");
    worker_scheduler = &self;
}

void create_fibres(Scheduler &self) {
    self.head = self.tail = 0;
    self.running = self.launch->threads;
    for (uint32_t i = 0; i < self.running; i++) {
        void **top = (void **)in_arena(self, STACKS_OFFSET + (i + 1) * STACK_BYTES);
        *--top = nullptr; // where a debugger's backtrace ends
        *--top = (void *)fibre_main;
        self.fibres[i] = {top - SAVED_REGISTERS, 0, i, 0, self.round - 1, 0, false};
        make_ready(self, &self.fibres[i]);
    }
    if (machine.jitter) std::shuffle(self.queue, self.queue + self.running, self.random);
}

} // namespace

void run_block(const Launch &launch, uint32_t index) {
    if (!worker_scheduler) create_scheduler();
    Scheduler &self = *worker_scheduler;
    self.launch = &launch;
    self.index = index;
    self.idle_rounds = 0;
    self.has_fenced_aliases = false;
    if (machine.jitter && self.random() % 4 == 0) usleep(self.random() % 1000);
    if (machine.poison) poison_shared_memory(self);
    memcpy(in_arena(self, ARGUMENTS_OFFSET), launch.arguments.data(), launch.arguments.size());
    create_fibres(self);
    self.fibre = self.queue[self.head++];
    sim_switch_stacks(&self.worker_stack_pointer, self.fibre->stack_pointer);
    self.apertures.clear();
    std::fill_n(self.aperture_cache, CACHED_APERTURES, CachedAperture());
}

void fail_in_kernel(const char *format, ...) {
    char text[256];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    fail("%s on device %d, block %u, thread %u: %s", block->launch->kernel->name,
         block->launch->device->ordinal, block->index, block->fibre->index, text);
}

Position position() {
    return {block->fibre->index, block->launch->threads, block->index, block->launch->blocks};
}

void pause_fibre() {
    make_ready(scheduler(), block->fibre);
    run_next(scheduler());
}

// A thread that spins twice in one round has seen all the others have their turn.
void spin() {
    Scheduler &self = scheduler();
    Fibre &fibre = *self.fibre;
    fibre.remote_polls = fibre.loaded_remote ? fibre.remote_polls + 1 : 0;
    fibre.loaded_remote = false;
    if (fibre.remote_polls > 2) fail_in_kernel("it polls another device's memory");
    if (fibre.spun_round == self.round) {
        unsigned idle = self.idle_rounds++;
        if (idle < EARLY_ROUNDS)
            back_off(idle);
        else if (idle % ROUNDS_PER_PAUSE == 0)
            back_off(EARLY_ROUNDS + (idle - EARLY_ROUNDS) * ROUNDS_PER_PAUSE);
        self.round++;
    }
    fibre.spun_round = self.round;
    pause_fibre();
}

bool barrier(uint32_t id, uint32_t threads, bool vote) {
    if (id >= BARRIERS || threads == 0 || threads % WARP_THREADS ||
        threads > block->launch->threads)
        fail_in_kernel("there is no barrier %u for %u threads", id, threads);
    return meet(scheduler().barriers[id], threads, threads, vote, [&](auto &arrived) {
        uint32_t warps = 0;
        uint64_t any = 0;
        for (Fibre *fibre : arrived) {
            warps |= 1U << fibre->index / WARP_THREADS;
            any |= fibre->value;
        }
        if (uint32_t(__builtin_popcount(warps)) != threads / WARP_THREADS)
            fail_in_kernel("parts of warps meet at barrier %u", id);
        for (Fibre *fibre : arrived) fibre->value = any;
    });
}

uint64_t warp_operation(WarpOperation operation, uint64_t value, int lane) {
    Meeting &warp = scheduler().warps[block->fibre->index / WARP_THREADS];
    block->fibre->lane = uint32_t(lane) % WARP_THREADS;
    return meet(warp, uint32_t(operation), WARP_THREADS, value, [&](auto &arrived) {
        uint64_t values[WARP_THREADS], ballot = 0;
        for (Fibre *fibre : arrived) {
            values[fibre->index % WARP_THREADS] = fibre->value;
            ballot |= (fibre->value & 1) << fibre->index % WARP_THREADS;
        }
        for (Fibre *fibre : arrived)
            fibre->value = operation == WarpOperation::read ? values[fibre->lane] : ballot;
    });
}

} // namespace sim
