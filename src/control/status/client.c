#include "control/status/client.h"
#include "base/system.h"
#include "base/text.h"
#include "control/socket/connection.h"
#include <search.h>
#include <string.h>

enum { CANCEL_CHECK_MS = 20 };

struct status_route {
    struct status_route *next;
    struct endpoint endpoint;
    struct auth_key secret;
};

struct status_request {
    struct status_request *next;
    struct status_process *process;
    struct status_group *group;       /* This is NULL in a request for a report. */
    const struct status_route *route; /* This is NULL while the unix socket is used. */
    struct connection connection;
    int64_t end_ms;
};

/* ---- What is known ---- */

static int order_of(uint64_t a, uint64_t b) { return (a > b) - (a < b); }

static int compare_processes(const void *left, const void *right) {
    return order_of(((const struct status_process *)left)->token,
                    ((const struct status_process *)right)->token);
}

static int compare_groups(const void *left, const void *right) {
    return order_of(((const struct status_group *)left)->comm_hash,
                    ((const struct status_group *)right)->comm_hash);
}

static int compare_members(const void *left, const void *right) {
    const struct status_member *a = left, *b = right;
    int by_process = order_of(a->identity.process, b->identity.process);
    return by_process ? by_process
                      : order_of(a->identity.index_in_process, b->identity.index_in_process);
}

/* Finds the item that equals `wanted`, or adds a copy of `wanted` to the tree and makes that the
 * head of `*list`. Each such struct begins with its `next`, which the caller has set to the old
 * head. */
static void *find_or_add(void **tree, void *list, const void *wanted, size_t bytes,
                         int (*compare)(const void *, const void *)) {
    void **found = tfind(wanted, tree, compare), *added = found ? NULL : malloc(bytes);
    if (!added) return found ? *found : NULL;
    if (!tsearch(memcpy(added, wanted, bytes), tree, compare)) {
        free(added);
        return NULL;
    }
    memcpy(list, &added, sizeof added);
    return added;
}

static struct status_process *process_for(struct status_client *client, uint64_t token) {
    struct status_process wanted = {client->processes, .token = token};
    return find_or_add(&client->process_tree, &client->processes, &wanted, sizeof wanted,
                       compare_processes);
}

struct status_group *status_client_find_group(const struct status_client *client,
                                              uint64_t comm_hash) {
    void **found =
        tfind(&(struct status_group){.comm_hash = comm_hash}, &client->group_tree, compare_groups);
    return found ? *found : NULL;
}

/* Another process's text is not trusted to be printable, or to end. */
static void clean(char *text, size_t bytes) {
    char given[ERROR_MESSAGE_BYTES] = "";
    memcpy(given, text, bytes - 1);
    *text = '\0';
    text_append_printable(text, bytes, given);
}

static struct status_process *add_member(struct status_client *client, struct status_group *group,
                                         int rank, const struct rank_identity *identity) {
    struct status_rank *place = &group->ranks[rank];
    if (place->member) return place->member->process;
    struct status_member wanted = {client->members, *identity,
                                   .process = process_for(client, identity->process)};
    clean(wanted.identity.host, sizeof identity->host);
    if (wanted.process)
        place->member = find_or_add(&client->member_tree, &client->members, &wanted, sizeof wanted,
                                    compare_members);
    if (!place->member) return NULL;
    place->group = group;
    place->next = place->member->ranks;
    place->member->ranks = place;
    return wanted.process;
}

static void take_rank(struct status_client *client, struct status_process *process,
                      struct rank_report *report, const struct link_report *links) {
    if (report->rank < 0 || report->rank >= report->nranks || report->nranks > MAX_RANKS) return;
    clean(report->label, sizeof report->label);
    clean(report->nan, sizeof report->nan);
    clean(report->text, sizeof report->text);
    struct status_group wanted = {client->groups, report->comm_hash, report->label, report->nranks,
                                  .source = process};
    struct status_group *group =
        find_or_add(&client->group_tree, &client->groups, &wanted, sizeof wanted, compare_groups);
    if (group && !group->ranks && SYSTEM_ALLOCATE(group->ranks, group->nranks) != COMM_SUCCESS)
        group->nranks = 0;
    if (!group || group->nranks != report->nranks ||
        !add_member(client, group, report->rank, &report->identity))
        return;
    group->ranks[report->rank].report = report;
    group->ranks[report->rank].links = links;
    group->is_in_init = report->waits[WAIT_INIT];
    if (client->asks_all) status_client_want_members(client, group);
}

/* This function and take_member_list take over `answer` if it is valid. */
static bool take_report(struct status_client *client, struct status_process *process, char *answer,
                        size_t bytes) {
    struct process_report *head = (struct process_report *)answer;
    if (bytes < sizeof *head || head->version != WIRE_VERSION ||
        bytes != sizeof *head + head->rank_count * sizeof(struct rank_report) +
                     head->link_count * sizeof(struct link_report))
        return false;
    clean(head->cause, sizeof head->cause);
    process->report = head;
    process->state = PROCESS_ANSWERED;
    struct rank_report *ranks = (struct rank_report *)(head + 1);
    struct link_report *links = (struct link_report *)(ranks + head->rank_count);
    for (uint32_t i = 0; i < head->link_count; i++)
        clean(links[i].transport, sizeof links->transport);
    for (uint32_t i = 0, left = head->link_count;
         i < head->rank_count && ranks[i].link_count <= left; left -= ranks[i++].link_count)
        take_rank(client, process, &ranks[i], links + head->link_count - left);
    return true;
}

static void add_route(struct status_client *client, struct status_process *process,
                      const struct endpoint *endpoint, struct auth_key secret) {
    struct status_route *route, **last = &process->routes;
    if (SYSTEM_ALLOCATE(route, 1) != COMM_SUCCESS) return;
    *route = (struct status_route){NULL, *endpoint, secret};
    while (*last) last = &(*last)->next;
    *last = route;
    if (process->state == PROCESS_GONE) process->state = PROCESS_UNASKED;
    if (client->asks_all) status_client_want_process(client, process);
}

static bool take_member_list(struct status_client *client, struct status_group *group, char *answer,
                             size_t bytes) {
    const struct member_list_head *head = (const struct member_list_head *)answer;
    const struct member_list_entry *entries = (const struct member_list_entry *)(head + 1);
    if (bytes != sizeof *head + group->nranks * sizeof *entries) return false;
    group->member_list = answer;
    for (int rank = 0; rank < group->nranks; rank++) {
        struct status_process *process = add_member(client, group, rank, &entries[rank].identity);
        if (process && !process->report)
            add_route(client, process, &entries[rank].endpoint, head->secret);
    }
    return true;
}

/* ---- Asking ---- */

static void enqueue(struct status_client *client, struct status_process *process,
                    struct status_group *group) {
    struct status_request *request;
    if (SYSTEM_ALLOCATE(request, 1) != COMM_SUCCESS) return;
    *request = (struct status_request){.process = process, .group = group};
    *(client->waiting ? client->last_waiting : &client->waiting) = request;
    client->last_waiting = &request->next;
}

void status_client_want_process(struct status_client *client, struct status_process *process) {
    if (process->state != PROCESS_UNASKED) return;
    process->state = PROCESS_ASKED;
    enqueue(client, process, NULL);
}

void status_client_want_members(struct status_client *client, struct status_group *group) {
    if (!group->is_wanted && !group->is_in_init) enqueue(client, group->source, group);
    group->is_wanted = true;
}

struct status_process *status_client_add_local(struct status_client *client, uint64_t token,
                                               const struct sockaddr_un *address) {
    struct status_process *process = process_for(client, token);
    if (process) process->local = *address;
    if (process) status_client_want_process(client, process);
    return process;
}

void status_client_add_endpoint(struct status_client *client, uint64_t token,
                                const struct endpoint *endpoint, struct auth_key secret) {
    struct status_process *process = process_for(client, token);
    if (process) add_route(client, process, endpoint, secret);
    if (process) status_client_want_process(client, process);
}

static void connect_locally(struct status_request *request) {
    const struct sockaddr_un *address = &request->process->local;
    int socket = socket_open(AF_UNIX);
    if (socket >= 0 &&
        connect(socket, (const struct sockaddr *)address, report_address_bytes(address)) == 0 &&
        socket_is_own_users(socket)) {
        connection_adopt(&request->connection, socket);
        return;
    }
    socket_close(&socket);
    connection_end(&request->connection, COMM_ERROR_REMOTE);
}

static void start(const struct status_client *client, struct status_request *request) {
    const struct status_route *route = request->process->routes;
    connection_close(&request->connection);
    request->route = request->process->local.sun_family ? NULL : route;
    if (request->route)
        connection_connect(
            &request->connection, &route->endpoint, route->secret,
            (struct greeting){PURPOSE_STATUS, NO_RANK, 0},
            &(struct connector_options){.patience_ms = client->answer_ms, .is_one_try = true});
    else
        connect_locally(request);
    uint64_t comm_hash = request->group ? request->group->comm_hash : 0;
    connection_send_data(&request->connection, &comm_hash, sizeof comm_hash, NULL, 0);
}

/* A refusal may only mean that the process has freed that communicator. Returns false if there is
 * no other route to the process. */
static bool give_up_route(struct status_request *request) {
    struct status_process *process = request->process;
    struct status_route *first = process->routes;
    if (!request->route) process->local.sun_family = 0;
    if (first && request->route == first) {
        process->routes = first->next;
        free(first);
    }
    return process->routes;
}

static void take_answer(struct status_client *client, const struct status_request *request,
                        const struct message *message) {
    char *answer = message->type == MESSAGE_DATA ? malloc(message->bytes + 1) : NULL;
    if (!answer) return;
    memcpy(answer, message->body, message->bytes);
    if (!(request->group ? take_member_list(client, request->group, answer, message->bytes)
                         : take_report(client, request->process, answer, message->bytes)))
        free(answer);
}

/* Returns false once the request is over. */
static bool step(struct status_client *client, struct status_request *request,
                 const struct poller *poller, int64_t now_ms) {
    struct connection *connection = &request->connection;
    struct message message;
    if (connection_receive(connection, poller, &message)) {
        take_answer(client, request, &message);
        return false;
    }
    if (now_ms >= request->end_ms) return false;
    if (connection->state != CONNECTION_ENDED) return true;
    if (!connection->was_open && connection->end_result != COMM_ERROR_REMOTE) return false;
    if (!connection->was_open && !give_up_route(request)) {
        if (!request->group) request->process->state = PROCESS_GONE;
        return false;
    }
    start(client, request);
    return true;
}

static void drop(struct status_request **place, enum process_state if_unanswered) {
    struct status_request *request = *place;
    *place = request->next;
    if (!request->group && request->process->state == PROCESS_ASKED)
        request->process->state = if_unanswered;
    connection_close(&request->connection);
    free(request);
}

void status_client_run(struct status_client *client) {
    struct poller poller = {0};
    for (int64_t now_ms; (now_ms = system_now_ms()) < client->end_ms &&
                         !(client->is_cancelled && *client->is_cancelled);) {
        int count = 0;
        for (struct status_request **place = &client->open; *place;) {
            if (step(client, *place, &poller, now_ms)) {
                place = &(*place)->next;
                count++;
            } else {
                drop(place, PROCESS_SILENT);
            }
        }
        for (struct status_request *request;
             count < client->max_open && (request = client->waiting); count++) {
            client->waiting = request->next;
            request->next = client->open;
            client->open = request;
            request->end_ms = now_ms + client->answer_ms;
            start(client, request);
        }
        if (count == 0) break;
        for (const struct status_request *request = client->open; request;
             request = request->next) {
            connection_watch(&request->connection, &poller);
            if (request->connection.state == CONNECTION_ENDED) poller_wake_at(&poller, now_ms);
        }
        poller_wake_at(&poller, now_ms + CANCEL_CHECK_MS);
        poller_wait(&poller);
    }
    while (client->open) drop(&client->open, PROCESS_UNASKED);
    while (client->waiting) drop(&client->waiting, PROCESS_UNASKED);
    poller_free(&poller);
}

void status_client_ask_ranks(struct status_client *client, struct status_group *group, int first,
                             int count) {
    status_client_want_members(client, group);
    status_client_run(client);
    for (int rank = first; rank < first + count; rank++)
        if (group->ranks[rank].member)
            status_client_want_process(client, group->ranks[rank].member->process);
    status_client_run(client);
}

static void free_process(void *argument) {
    struct status_process *process = argument;
    for (struct status_route *route; (route = process->routes); free(route))
        process->routes = route->next;
    free((void *)process->report);
    free(process);
}

static void free_group(void *argument) {
    struct status_group *group = argument;
    free(group->ranks);
    free(group->member_list);
    free(group);
}

void status_client_free(struct status_client *client) {
    tdestroy(client->process_tree, free_process);
    tdestroy(client->group_tree, free_group);
    tdestroy(client->member_tree, free);
}
