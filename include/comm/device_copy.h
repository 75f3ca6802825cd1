/* Copies bytes with several threads of a kernel. Programs use none of these names directly. */
#ifndef COMM_DEVICE_COPY_H
#define COMM_DEVICE_COPY_H

/* `to` and `from` are equally far from the start of a Unit. */
template <class Unit>
COMM_INLINE void comm_copy_units(comm_threads threads, char *to, const char *from, uint64_t bytes) {
    const int in_flight = 4;
    uint64_t head = -(uintptr_t)to % sizeof(Unit);
    if (head > bytes) head = bytes;
    uint64_t units = (bytes - head) / sizeof(Unit), tail = head + units * sizeof(Unit);
    Unit *targets = (Unit *)(to + head);
    const Unit *sources = (const Unit *)(from + head);
    for (uint64_t first = threads.index; first < units; first += in_flight * threads.count) {
        Unit loaded[in_flight] = {};
        for (int i = 0; i < in_flight; i++)
            if (first + i * threads.count < units) loaded[i] = sources[first + i * threads.count];
        for (int i = 0; i < in_flight; i++)
            if (first + i * threads.count < units)
                comm_store_unit(&targets[first + i * threads.count], loaded[i]);
    }
    for (uint64_t i = threads.index; i < head; i += threads.count) to[i] = from[i];
    for (uint64_t i = tail + threads.index; i < bytes; i += threads.count) to[i] = from[i];
}

COMM_INLINE void comm_copy(comm_threads threads, char *to, const char *from, uint64_t bytes) {
    uintptr_t skew = (uintptr_t)to ^ (uintptr_t)from;
    if (skew % sizeof(comm_vector) == 0)
        comm_copy_units<comm_vector>(threads, to, from, bytes);
    else if (skew % sizeof(uint32_t) == 0)
        comm_copy_units<uint32_t>(threads, to, from, bytes);
    else
        comm_copy_units<char>(threads, to, from, bytes);
}

#endif
