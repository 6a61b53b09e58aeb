#include "support/training.h"

#include "base/hash.h"
#include "base/memory.h"
#include "support/call.h"
#include "support/lazy_tier.h"
#include "support/random.h"

#include <stdio.h>

enum { WEIGHT_GRADIENT_BYTES = 1000 };

/* One forward, and what is left of it. */
typedef struct graph {
    int step, call_count, stream_index;
    storage *given[FIRST_LOCAL], *output;
    test_call calls[MOST_CALLS];
} graph;

typedef struct trainer {
    const trial *setup;
    const scenario *scenario;
    heap heap;
    recoup_ledger *ledger; /* NULL in plain training */
    recoup_client *clients[CLIENTS];
    recoup_tier *tiers[TIERS];
    recoup_budget budget;
    storage *weight_gradients[MOST_BLOCKS];
    bool accumulating;
    graph *delayed;
    outcome outcome;
} trainer;

static recoup_status need_client(trainer *t, int number) {
    if (t->clients[number]) return RECOUP_OK;
    recoup_settings settings = {.policy = t->scenario->policies[number],
                                .budget = t->budget,
                                .block_count = t->scenario->second_client_from,
                                .tiers = {t->tiers[0], t->tiers[1]}};
    if (number) settings.block_count = t->scenario->block_count - settings.block_count;
    return recoup_client_new(t->ledger, &settings, &t->clients[number]);
}

static recoup_status begin_step(trainer *t, recoup_client *client) {
    recoup_start start = {.held_bytes = t->heap.now_bytes,
                          .free_bytes = RC_MAX(t->budget.bytes - t->heap.now_bytes, 0),
                          .margin = t->scenario->margin,
                          .accumulating = t->accumulating};
    recoup_status status = recoup_step_begin(client, &start);
    if (status != RECOUP_OVER_BUDGET) return status;
    recoup_shortfall shortfall = recoup_client_shortfall(client);
    if (!t->outcome.shortfall.floor_bytes) t->outcome.shortfall = shortfall;
    if (shortfall.floor_bytes <= shortfall.budget_bytes)
        complain(&t->heap, "a budget of %lld bytes is refused, for a floor of %lld",
                 (long long)shortfall.budget_bytes, (long long)shortfall.floor_bytes);
    RC_TRY(
        recoup_client_set_budget(client, (recoup_budget){t->budget.kind, shortfall.floor_bytes}));
    return recoup_step_begin(client, &start);
}

static storage *new_input(trainer *t, int step, int variable) {
    size_t bytes =
        bytes_of_units(t->scenario->programs[0].units[variable], t->scenario->steps[step].tokens);
    return storage_new(&t->heap, bytes, (unsigned)rc_mix(step, variable));
}

static void let_go(storage **held) {
    if (*held) storage_expect(*held, (*held)->content);
    storage_release(*held);
    *held = NULL;
}

static recoup_status run_block(trainer *t, graph *g, int place) {
    const scenario *s = t->scenario;
    const script *step = &s->steps[g->step];
    int block = step->blocks[place];
    int number = block >= s->second_client_from;
    if (t->ledger) {
        RC_TRY(need_client(t, number));
        if (!place || !recoup_step_has(t->clients[number]))
            RC_TRY(begin_step(t, t->clients[number]));
    }
    if (!place) {
        g->output = new_input(t, g->step, HIDDEN);
        g->given[CONDITION] = new_input(t, g->step, CONDITION);
        if (s->traits & KEEPS_INPUTS) g->given[HIDDEN] = storage_retain(g->output);
    }
    test_call *call = &g->calls[g->call_count++];
    *call = (test_call){
        .heap = &t->heap, .program = &s->programs[step->programs[place]], .tokens = step->tokens};
    recoup_entry entry = {.block = block - (number * s->second_client_from), .key = step->tokens};
    entry.index = entry.block;
    if (!(s->traits & CHANGES_PROGRAM)) entry.key = rc_mix(entry.key, step->programs[place]);
    storage *given[FIRST_LOCAL] = {g->output, g->given[CONDITION], g->given[STATE]};
    storage *result = NULL;
    RC_TRY(call_forward(call, t->clients[number], entry, given, &result));
    heap_may_run_short(&t->heap);
    storage *written = s->written_by_caller[block] == 1 ? g->output : result;
    if (s->written_by_caller[block] && g->step >= s->caller_writes_from)
        storage_write(written, written->content + 1);
    storage_release(g->output);
    g->output = result;
    return RECOUP_OK;
}

static int stream_index_of(const trainer *t, int step) {
    unsigned switches = (t->scenario->traits & SWITCHES_STREAMS) ? (unsigned)step : 0;
    return (int)((t->scenario->seed + switches) % DEVICE_STREAMS);
}

static graph *graph_new(trainer *t, int step) {
    graph *made = malloc(sizeof *made);
    if (!made) abort();
    made->step = step;
    made->call_count = 0;
    made->stream_index = t->heap.stream_index = stream_index_of(t, step);
    made->output = made->given[HIDDEN] = made->given[CONDITION] = NULL;
    made->given[STATE] = new_input(t, step, STATE);
    return made;
}

static void drop_tickets(graph *g, bool only_unused) {
    for (test_call *call = g->calls; call < g->calls + g->call_count; call++)
        for (int ticket = 0; ticket < call->ticket_count; ticket++)
            if (!only_unused || ((call->program->dropped_after_forward >> ticket) & 1U))
                call_drop(call, ticket);
}

static void graph_free(graph *g) {
    if (!g) return;
    drop_tickets(g, false);
    let_go(&g->output);
    for (int variable = 0; variable < FIRST_LOCAL; variable++) let_go(&g->given[variable]);
    free(g);
}

static void note_what_is_saved(const trainer *t, const graph *g) {
    reference *plain = t->setup->reference;
    for (int place = 0; place < g->call_count; place++)
        for (int ticket = 0; ticket < g->calls[place].ticket_count; ticket++) {
            const storage *saved = g->calls[place].tickets[ticket].storage;
            plain->contents[g->step][place][ticket] = saved->content;
            plain->is_refused[g->step][place][ticket] =
                saved->version != g->calls[place].final_versions[ticket];
        }
}

static recoup_status forward(trainer *t, graph *g) {
    const script *step = &t->scenario->steps[g->step];
    for (int place = 0; place < step->call_count; place++) RC_TRY(run_block(t, g, place));
    if (!(t->scenario->traits & KEEPS_INPUTS)) {
        let_go(&g->output);
        let_go(&g->given[CONDITION]);
    }
    if (!t->ledger) note_what_is_saved(t, g);
    if (t->ledger) RC_TRY(recoup_step_forward_done(t->ledger));
    drop_tickets(g, true);
    if (step->replaces_client) {
        recoup_client_free(t->clients[0]);
        t->clients[0] = NULL;
    }
    return RECOUP_OK;
}

/* Leaves `*restored` NULL where plain training would refuse the ticket. */
static recoup_status restore(trainer *t, graph *g, int place, int ticket, bool retain,
                             storage **restored) {
    test_call *call = &g->calls[place];
    if (t->setup->reference->is_refused[g->step][place][ticket]) return RECOUP_OK;
    recoup_status status = call_restore(call, ticket, retain, restored);
    /* A program may catch the error, and ask again. */
    if (status != RECOUP_OK && ticket % 2) status = call_restore(call, ticket, retain, restored);
    return status;
}

static recoup_status run_node(trainer *t, graph *g, int place, const node *one, bool retain,
                              storage **gradient) {
    test_call *call = &g->calls[place];
    storage *restored[MOST_OPERANDS] = {0};
    recoup_status status = RECOUP_OK;
    for (int i = 0; i < one->ticket_count && status == RECOUP_OK; i++)
        status = restore(t, g, place, one->tickets[i], retain, &restored[i]);
    heap_may_run_short(&t->heap);
    storage *next = storage_new(&t->heap, bytes_of_units(one->gradient_units, call->tokens), 0);
    storage_release(*gradient);
    *gradient = next;
    for (int i = 0; i < one->ticket_count; i++) {
        if (!restored[i]) continue;
        storage_expect(restored[i], t->setup->reference->contents[g->step][place][one->tickets[i]]);
        storage_release(restored[i]);
    }
    for (int i = one->keeps_first; i < one->ticket_count && !retain; i++)
        call_drop(call, one->tickets[i]);
    /* Nodes come in any order here, so this puts back tickets that are still to be used too. */
    if (retain && call->tape && one->ticket_count && one->gradient_units % 2)
        recoup_tape_put_back(call->tape, call->tickets[one->tickets[0]].id);
    return status;
}

/* The latest call with a node left, or any such call, or -1. */
static int next_call(const trainer *t, const graph *g, const int *done, uint64_t *random) {
    int found = -1;
    for (int place = g->call_count - 1; place >= 0; place--) {
        if (done[place] == g->calls[place].program->node_count) continue;
        found = place;
        if (!(t->scenario->traits & ODD_CALL_ORDER) || !one_in(random, 3)) break;
    }
    return found;
}

static recoup_status backward(trainer *t, graph *g, bool retain) {
    const script *step = &t->scenario->steps[g->step];
    int done[MOST_CALLS] = {0};
    uint64_t random = t->scenario->seed;
    t->heap.stream_index = g->stream_index;
    storage *gradient = storage_new(&t->heap, bytes_of_units(HIDDEN_UNITS, step->tokens), 0);
    recoup_status status = RECOUP_OK;
    for (int place = 0; status == RECOUP_OK && (place = next_call(t, g, done, &random)) >= 0;) {
        const program *p = g->calls[place].program;
        status = run_node(t, g, place, &p->nodes[done[place]++], retain, &gradient);
        storage **weight_gradient = &t->weight_gradients[step->blocks[place]];
        if (!*weight_gradient) *weight_gradient = storage_new(&t->heap, WEIGHT_GRADIENT_BYTES, 0);
    }
    storage_release(gradient);
    t->heap.stream_index = stream_index_of(t, g->step + 1);
    return status == RECOUP_OK && t->ledger ? recoup_step_end(t->ledger) : status;
}

static void free_gradients(trainer *t) {
    for (int block = 0; block < MOST_BLOCKS; block++) {
        storage_release(t->weight_gradients[block]);
        t->weight_gradients[block] = NULL;
    }
}

static void take_notices(trainer *t) {
    for (int number = 0; number < CLIENTS; number++) {
        if (!t->clients[number]) continue;
        recoup_notice notice = RECOUP_NOTICE_NONE;
        while ((notice = recoup_client_notice(t->clients[number])) != RECOUP_NOTICE_NONE)
            ++*(notice == RECOUP_NOTICE_TIER_FAILED ? &t->outcome.tier_notices
                                                    : &t->outcome.budget_notices);
    }
}

static void run_step(trainer *t, int index) {
    const script *step = &t->scenario->steps[index];
    step_outcome *found = &t->outcome.steps[index];
    graph *g = graph_new(t, index);
    found->held_bytes = t->heap.peak_bytes = t->heap.now_bytes;
    recoup_status status = forward(t, g);
    if (status == RECOUP_OK && t->delayed) status = backward(t, t->delayed, false);
    graph_free(t->delayed);
    t->delayed = status == RECOUP_OK && step->ending == DELAYED_BACKWARD ? g : NULL;
    if (status == RECOUP_OK && step->ending <= RETAINED_BACKWARD)
        status = backward(t, g, step->ending == RETAINED_BACKWARD);
    found->peak_bytes = t->heap.peak_bytes - found->held_bytes;
    if (t->clients[0]) found->stats = recoup_client_stats(t->clients[0]);
    found->stats.blocks = NULL;
    if (status == RECOUP_OK && step->ending == RETAINED_BACKWARD) status = backward(t, g, false);
    found->status = status;
    if (status != RECOUP_OK && !t->outcome.failed_steps++)
        (void)snprintf(t->outcome.failure, sizeof t->outcome.failure, "%s", recoup_last_error());
    if (!t->delayed) graph_free(g);
    t->accumulating = step->keeps_gradients && step->ending <= RETAINED_BACKWARD;
    if (!t->accumulating) free_gradients(t);
    take_notices(t);
}

static void run_steps(trainer *t) {
    for (int index = 0; index < t->scenario->step_count; index++) {
        if (t->setup->before_step) t->setup->before_step(index);
        run_step(t, index);
    }
}

static recoup_status make_tier(trainer *t, int place) {
    const tier_choice *choice = &t->scenario->tiers[place];
    const test_rig *rig = t->setup->rig;
    recoup_tier **tier = &t->tiers[place];
    if (choice->source == HOST_TIER)
        return recoup_host_tier_new(rig->ordinal, choice->capacity_bytes, 1, tier);
    if (choice->source == DISK_TIER)
        return recoup_disk_tier_new(rig->folder, rig->ordinal, choice->capacity_bytes, 1, tier);
    if (choice->source == LAZY_TIER)
        *tier = lazy_tier_new(&t->heap, choice->capacity_bytes, choice->bytes_per_second);
    return RECOUP_OK;
}

static bool always_for_lack_of_memory(void *context) { return context != NULL; }

static recoup_status set_up(trainer *t) {
    for (int place = 0; place < TIERS; place++) RC_TRY(make_tier(t, place));
    recoup_host host = heap_host(&t->heap);
    add_call_callbacks(&host);
    recoup_device device = {.ordinal = t->setup->rig->ordinal,
                            .untimed = !t->scenario->timed,
                            .flops_per_second = 1e11,
                            .bytes_per_second = 2e9};
    if (t->setup->runs_short) host.ran_out = always_for_lack_of_memory;
    RC_TRY(recoup_ledger_new(&host, &device, &t->ledger));
    if (t->setup->runs_short) t->heap.ledger = t->ledger;
    t->heap.random = t->scenario->seed;
    return RECOUP_OK;
}

/* A graph may be the last to go, after its client and its ledger. */
static void tear_down(trainer *t) {
    recoup_ledger_free(t->ledger);
    for (int number = 0; number < CLIENTS; number++) recoup_client_free(t->clients[number]);
    graph_free(t->delayed);
    free_gradients(t);
    for (int place = 0; place < TIERS; place++) {
        recoup_tier_info info = recoup_tier_describe(t->tiers[place]);
        if (info.used_bytes) complain(&t->heap, "%zu bytes leaked in a tier", info.used_bytes);
        t->outcome.written_bytes[place] = info.written_bytes;
        recoup_tier_free(t->tiers[place]);
    }
    const char *problem = t->heap.device ? device_finish(t->heap.device) : "";
    if (*problem) complain(&t->heap, "%s", problem);
    heap_clear(&t->heap);
    memcpy(t->outcome.problem, t->heap.problem, sizeof t->outcome.problem);
}

/* A re-run that an earlier call promised has held nothing to peek at. */
static bool may_lose(const scenario *plan) {
    unsigned erratic = RERUNS | PEEKS | CHANGES_PROGRAM;
    return (plan->traits & LATE_WRITES) || (plan->traits & erratic) == erratic;
}

void train_plainly(const scenario *plan, reference *made) {
    memset(made, 0, sizeof *made);
    trial setup = {.scenario = plan, .reference = made};
    trainer t = {.setup = &setup, .scenario = plan, .heap.failure_countdown = -1};
    run_steps(&t);
    tear_down(&t);
    made->outcome = t.outcome;
    made->may_lose = may_lose(plan) || memchr(made->is_refused, true, sizeof made->is_refused);
}

outcome train(const trial *setup) {
    trainer t = {
        .setup = setup,
        .scenario = setup->scenario,
        .budget = setup->scenario->budget,
        .heap = {.device = setup->rig->device, .failure_countdown = setup->failing_callback - 1}};
    if (set_up(&t) == RECOUP_OK) {
        run_steps(&t);
    } else {
        t.outcome.failed_steps = 1;
        (void)snprintf(t.outcome.failure, sizeof t.outcome.failure, "%s", recoup_last_error());
    }
    tear_down(&t);
    t.outcome.shed_count = t.heap.shed_count;
    t.outcome.callback_failed = setup->failing_callback && t.heap.failure_countdown < 0;
    return t.outcome;
}

void assert_sound(const trial *setup, const outcome *found, int most_failed_steps) {
    const scenario *s = setup->scenario;
    int failed_steps = found->failed_steps;
    for (int step = 0; step < s->step_count; step++)
        failed_steps -= found->steps[step].status == RECOUP_LOST && setup->reference->may_lose;
    const char *problem = found->problem;
    if (!*problem && failed_steps > most_failed_steps) problem = found->failure;
    if (*problem) fail_msg("seed %u, with traits %#x: %s", s->seed, s->traits, problem);
}
