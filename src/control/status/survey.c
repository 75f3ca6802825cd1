#include "control/status/survey.h"
#include "base/system.h"
#include "base/text.h"
#include "control/connection.h"
#include <search.h>
#include <string.h>

enum { LOOK_MS = 20 };

struct survey_route {
    struct survey_route *next;
    struct contact contact;
    struct key secret;
};

struct question {
    struct question *next;
    struct surveyed_process *process;
    struct surveyed_group *group;     /* NULL for a report */
    const struct survey_route *route; /* NULL for the unix socket */
    struct connection connection;
    int64_t end_ms;
};

/* ---- What is known ---- */

static int order_of(uint64_t a, uint64_t b) { return (a > b) - (a < b); }

static int compare_processes(const void *left, const void *right) {
    return order_of(((const struct surveyed_process *)left)->token,
                    ((const struct surveyed_process *)right)->token);
}

static int compare_groups(const void *left, const void *right) {
    return order_of(((const struct surveyed_group *)left)->identity,
                    ((const struct surveyed_group *)right)->identity);
}

static int compare_members(const void *left, const void *right) {
    const struct surveyed_member *a = left, *b = right;
    int by_process = order_of(a->actor.process, b->actor.process);
    return by_process ? by_process : order_of(a->actor.seat, b->actor.seat);
}

/* Finds the like of `wanted`, or adds a copy of it and sets `*list` to that. Each struct begins
 * with its `next`, which `wanted` has as `*list`. */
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

static struct surveyed_process *process_for(struct survey *survey, uint64_t token) {
    struct surveyed_process wanted = {survey->processes, .token = token};
    return find_or_add(&survey->process_tree, &survey->processes, &wanted, sizeof wanted,
                       compare_processes);
}

struct surveyed_group *survey_find_group(const struct survey *survey, uint64_t identity) {
    void **found =
        tfind(&(struct surveyed_group){.identity = identity}, &survey->group_tree, compare_groups);
    return found ? *found : NULL;
}

/* Another process's text is not trusted to be printable, or to end. */
static void clean(char *text, size_t bytes) {
    char given[WIRE_TEXT_BYTES] = "";
    memcpy(given, text, bytes - 1);
    *text = '\0';
    text_append_printable(text, bytes, given);
}

static struct surveyed_process *seat(struct survey *survey, struct surveyed_group *group, int rank,
                                     const struct actor *actor) {
    struct place_in_group *place = &group->places[rank];
    if (place->member) return place->member->process;
    struct surveyed_member wanted = {survey->members, *actor,
                                     .process = process_for(survey, actor->process)};
    clean(wanted.actor.host, sizeof actor->host);
    if (wanted.process)
        place->member = find_or_add(&survey->member_tree, &survey->members, &wanted, sizeof wanted,
                                    compare_members);
    if (!place->member) return NULL;
    place->group = group;
    place->next = place->member->places;
    place->member->places = place;
    return wanted.process;
}

static void take_rank(struct survey *survey, struct surveyed_process *process,
                      struct rank_report *report, const struct link_report *links) {
    if (report->rank < 0 || report->rank >= report->nranks || report->nranks > MAX_RANKS) return;
    clean(report->label, sizeof report->label);
    clean(report->failure_text, sizeof report->failure_text);
    struct surveyed_group wanted = {survey->groups, report->identity, report->label, report->nranks,
                                    .teller = process};
    struct surveyed_group *group =
        find_or_add(&survey->group_tree, &survey->groups, &wanted, sizeof wanted, compare_groups);
    if (group && !group->places && SYSTEM_ALLOCATE(group->places, group->nranks) != COMM_SUCCESS)
        group->nranks = 0;
    if (!group || group->nranks != report->nranks ||
        !seat(survey, group, report->rank, &report->actor))
        return;
    group->places[report->rank].report = report;
    group->places[report->rank].links = links;
    if (survey->is_greedy) survey_want_register(survey, group);
}

/* These two take over `answer` if it is valid. */
static bool take_report(struct survey *survey, struct surveyed_process *process, char *answer,
                        size_t bytes) {
    struct process_report *head = (struct process_report *)answer;
    if (bytes < sizeof *head || head->version != WIRE_VERSION ||
        bytes != sizeof *head + head->rank_count * sizeof(struct rank_report) +
                     head->link_count * sizeof(struct link_report))
        return false;
    clean(head->cause, sizeof head->cause);
    process->report = head;
    process->standing = STANDING_ANSWERED;
    struct rank_report *ranks = (struct rank_report *)(head + 1);
    struct link_report *links = (struct link_report *)(ranks + head->rank_count);
    for (uint32_t i = 0; i < head->link_count; i++)
        clean(links[i].transport, sizeof links->transport);
    for (uint32_t i = 0, left = head->link_count;
         i < head->rank_count && ranks[i].link_count <= left; left -= ranks[i++].link_count)
        take_rank(survey, process, &ranks[i], links + head->link_count - left);
    return true;
}

static void add_route(struct survey *survey, struct surveyed_process *process,
                      const struct contact *contact, struct key secret) {
    struct survey_route *route, **last = &process->routes;
    if (SYSTEM_ALLOCATE(route, 1) != COMM_SUCCESS) return;
    *route = (struct survey_route){NULL, *contact, secret};
    while (*last) last = &(*last)->next;
    *last = route;
    if (process->standing == STANDING_GONE) process->standing = STANDING_UNASKED;
    if (survey->is_greedy) survey_want_process(survey, process);
}

static bool take_register(struct survey *survey, struct surveyed_group *group, char *answer,
                          size_t bytes) {
    const struct register_head *head = (const struct register_head *)answer;
    const struct register_entry *entries = (const struct register_entry *)(head + 1);
    if (bytes != sizeof *head + group->nranks * sizeof *entries) return false;
    group->entries = answer;
    for (int rank = 0; rank < group->nranks; rank++) {
        struct surveyed_process *process = seat(survey, group, rank, &entries[rank].actor);
        if (process && !process->report)
            add_route(survey, process, &entries[rank].contact, head->secret);
    }
    return true;
}

/* ---- Asking ---- */

static void enqueue(struct survey *survey, struct surveyed_process *process,
                    struct surveyed_group *group) {
    struct question *question;
    if (SYSTEM_ALLOCATE(question, 1) != COMM_SUCCESS) return;
    *question = (struct question){.process = process, .group = group};
    *(survey->waiting ? survey->last_waiting : &survey->waiting) = question;
    survey->last_waiting = &question->next;
}

void survey_want_process(struct survey *survey, struct surveyed_process *process) {
    if (process->standing != STANDING_UNASKED) return;
    process->standing = STANDING_ASKED;
    enqueue(survey, process, NULL);
}

void survey_want_register(struct survey *survey, struct surveyed_group *group) {
    if (!group->is_wanted) enqueue(survey, group->teller, group);
    group->is_wanted = true;
}

struct surveyed_process *survey_add_local(struct survey *survey, uint64_t token,
                                          const struct sockaddr_un *address) {
    struct surveyed_process *process = process_for(survey, token);
    if (process) process->local = *address;
    if (process) survey_want_process(survey, process);
    return process;
}

void survey_add_contact(struct survey *survey, uint64_t token, const struct contact *contact,
                        struct key secret) {
    struct surveyed_process *process = process_for(survey, token);
    if (process) add_route(survey, process, contact, secret);
    if (process) survey_want_process(survey, process);
}

static void connect_locally(struct question *question) {
    const struct sockaddr_un *address = &question->process->local;
    int socket = socket_open(AF_UNIX);
    if (socket >= 0 &&
        connect(socket, (const struct sockaddr *)address, report_address_bytes(address)) == 0 &&
        socket_is_own_users(socket)) {
        connection_adopt(&question->connection, socket);
        return;
    }
    socket_close(&socket);
    connection_end(&question->connection, COMM_ERROR_REMOTE);
}

static void start(const struct survey *survey, struct question *question) {
    const struct survey_route *route = question->process->routes;
    connection_close(&question->connection);
    question->route = question->process->local.sun_family ? NULL : route;
    if (question->route)
        connection_dial(
            &question->connection, &route->contact, route->secret,
            (struct greeting){PURPOSE_STATUS, NO_RANK, 0},
            &(struct dial_options){.patience_ms = survey->answer_ms, .is_one_try = true});
    else
        connect_locally(question);
    uint64_t identity = question->group ? question->group->identity : 0;
    connection_send_parts(&question->connection, &identity, sizeof identity, NULL, 0);
}

/* The process may have freed just that communicator. False if there is no other way to it. */
static bool give_up_route(struct question *question) {
    struct surveyed_process *process = question->process;
    struct survey_route *first = process->routes;
    if (!question->route) process->local.sun_family = 0;
    if (first && question->route == first) {
        process->routes = first->next;
        free(first);
    }
    return process->routes;
}

static void take_answer(struct survey *survey, const struct question *question,
                        const struct message *message) {
    char *answer = message->type == MESSAGE_GATHER ? malloc(message->bytes + 1) : NULL;
    if (!answer) return;
    memcpy(answer, message->body, message->bytes);
    if (!(question->group ? take_register(survey, question->group, answer, message->bytes)
                          : take_report(survey, question->process, answer, message->bytes)))
        free(answer);
}

/* False once it is over. */
static bool step(struct survey *survey, struct question *question, const struct poller *poller,
                 int64_t now_ms) {
    struct connection *connection = &question->connection;
    struct message message;
    if (connection_receive(connection, poller, &message)) {
        take_answer(survey, question, &message);
        return false;
    }
    if (now_ms >= question->end_ms) return false;
    if (connection->state != CONNECTION_ENDED) return true;
    if (!connection->was_open && connection->ending != COMM_ERROR_REMOTE) return false;
    if (!connection->was_open && !give_up_route(question)) {
        if (!question->group) question->process->standing = STANDING_GONE;
        return false;
    }
    start(survey, question);
    return true;
}

static void drop(struct question **place, enum standing if_unanswered) {
    struct question *question = *place;
    *place = question->next;
    if (!question->group && question->process->standing == STANDING_ASKED)
        question->process->standing = if_unanswered;
    connection_close(&question->connection);
    free(question);
}

void survey_run(struct survey *survey) {
    struct poller poller = {0};
    for (int64_t now_ms; (now_ms = system_now_ms()) < survey->end_ms &&
                         !(survey->is_cancelled && *survey->is_cancelled);) {
        int count = 0;
        for (struct question **place = &survey->open; *place;) {
            if (step(survey, *place, &poller, now_ms)) {
                place = &(*place)->next;
                count++;
            } else {
                drop(place, STANDING_SILENT);
            }
        }
        for (struct question *question; count < survey->most_open && (question = survey->waiting);
             count++) {
            survey->waiting = question->next;
            question->next = survey->open;
            survey->open = question;
            question->end_ms = now_ms + survey->answer_ms;
            start(survey, question);
        }
        if (count == 0) break;
        for (const struct question *question = survey->open; question; question = question->next) {
            connection_watch(&question->connection, &poller);
            if (question->connection.state == CONNECTION_ENDED) poller_wake_at(&poller, now_ms);
        }
        poller_wake_at(&poller, now_ms + LOOK_MS);
        poller_wait(&poller);
    }
    while (survey->open) drop(&survey->open, STANDING_UNASKED);
    while (survey->waiting) drop(&survey->waiting, STANDING_UNASKED);
    poller_free(&poller);
}

static void free_process(void *argument) {
    struct surveyed_process *process = argument;
    for (struct survey_route *route; (route = process->routes); free(route))
        process->routes = route->next;
    free((void *)process->report);
    free(process);
}

static void free_group(void *argument) {
    struct surveyed_group *group = argument;
    free(group->places);
    free(group->entries);
    free(group);
}

void survey_free(struct survey *survey) {
    tdestroy(survey->process_tree, free_process);
    tdestroy(survey->group_tree, free_group);
    tdestroy(survey->member_tree, free);
}
