#include "control/peers/address_book.h"
#include "base/error.h"
#include "base/system.h"

comm_result_t address_book_init(struct address_book *book, int rank, int nranks,
                                const char *allowed_interfaces) {
    book->nranks = nranks;
    COMM_TRY(SYSTEM_ALLOCATE(book->endpoints, nranks));
    COMM_TRY(SYSTEM_ALLOCATE(book->paths, nranks));
    COMM_TRY(interfaces_list(&book->interfaces, allowed_interfaces));
    return endpoint_create(&book->endpoints[rank], &book->interfaces);
}

void address_book_free(struct address_book *book) {
    for (int peer = 0; book->paths && peer < book->nranks; peer++) free(book->paths[peer]);
    free(book->paths);
    free(book->endpoints);
}

const struct paths *address_book_paths(struct address_book *book, int peer) {
    struct paths **paths = &book->paths[peer];
    if (!*paths) (void)paths_find(paths, &book->interfaces, &book->endpoints[peer]);
    return *paths;
}

bool address_book_is_remote(const struct address_book *book, int peer) {
    return book->endpoints[peer].machine != endpoint_machine();
}

comm_result_t address_book_explain_failure(comm_result_t result, int peer) {
    if (result == COMM_ERROR_SYSTEM) return result;
    return error_set(COMM_ERROR_REMOTE, "cannot reach rank %d (%s). %s", peer, error_message(),
                     result == COMM_ERROR_TIMEOUT ? INTERFACE_ADVICE
                                                  : "It has destroyed the communicator, or died.");
}
