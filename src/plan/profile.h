/* What is known of a step: its calls in order, and the programs that they run. */
#ifndef RC_PROFILE_H
#define RC_PROFILE_H

#include "plan/frontier.h"
#include "plan/policy.h"
#include "recoup.h"

/* A graph, shared by all calls that do the same on the same sizes, with its options. */
typedef struct rc_program {
    int references;
    recoup_graph graph;
    uint64_t structure, sizes, backward; /* hashes; `backward` is 0 while that is only modelled */
    uint64_t *signatures;                /* the structure up to and including each operation */
    bool accumulating;
    bool borrowed; /* the backward is that of a program of other sizes */
    int measured_steps, timed_steps;
    uint64_t measured_in, backward_in, timed_in; /* the latest such steps */
    rc_options frontier;                         /* all options found so far */
    rc_options menus[RC_FAMILY_SETS]; /* slices of `frontier`, one for each mask of families */
} rc_program;

recoup_status rc_program_new(const recoup_graph *graph, rc_program **program);
rc_program *rc_program_retain(rc_program *program);
void rc_program_release(rc_program *program);

/* The options of exactly these families, whatever was asked for before. A later call for other
 * families invalidates pointers to single options, but not `*options`. After changing the graph,
 * clear the frontier. */
recoup_status rc_program_options(rc_program *program, unsigned families,
                                 const rc_options **options);

/* What a plan may do with a block's frozen weights. */
typedef enum rc_weights_rule {
    RC_WEIGHTS_IGNORED, /* they are part of what is held at the step's start */
    RC_WEIGHTS_PLANNED,
    RC_WEIGHTS_STREAMED,
    RC_WEIGHTS_STAYING,
} rc_weights_rule;

typedef struct rc_call {
    recoup_call measured;
    rc_program *program; /* a reference */
    double scale;        /* how much larger the call is expected to be than its program */
    uint64_t client, key, kind;
    int64_t sizes[RECOUP_MAX_SIZES]; /* as in recoup_entry */
    int32_t witness;                 /* as in recoup_exit, like `saved_bytes` */
    int64_t saved_bytes;
    bool accumulating;
    bool estimated; /* taken from a step of another shape */

    /* Set for each plan: */
    rc_rule rule;
    rc_rerun_vote vote;
    bool can_checkpoint; /* the tensor library can re-run it with no tape */
    rc_weights_rule weights;
    unsigned tiers; /* a bit for each of the request's links that it may use */
} rc_call;

struct recoup_profile {
    RC_LIST(rc_call) calls;
    int64_t lead_in_bytes;
    RC_LIST(rc_program *) programs; /* as numbered in `calls`; only in profiles handed out */
};

/* Takes a new reference to the call's program. */
recoup_status rc_profile_append(recoup_profile *profile, const rc_call *call);
void rc_profile_clear(recoup_profile *profile);

/* A copy that shares nothing with `profile`, and has its graphs numbered. */
recoup_status rc_profile_export(const recoup_profile *profile, recoup_profile **copy);

static inline bool rc_same_weights(const rc_call *a, const rc_call *b) {
    return a->client == b->client && a->measured.block == b->measured.block &&
           a->measured.weight_bytes == b->measured.weight_bytes;
}

/* Fates refer to values on a tape. So a call can go without a tape only if it keeps everything, or
 * is re-run whole. */
static inline bool rc_is_untaped(const rc_call *call, const rc_option *option) {
    bool keeps_all = !option->transfer_count && option->replay_seconds == 0;
    if (option->rerun) return call->can_checkpoint && !option->skips;
    return call->rule == RC_RULE_PLANNED && keeps_all;
}

/* Whether the step pays for recording the call's operations. */
static inline bool rc_pays_for_tape(const rc_call *call, const rc_option *option) {
    return rc_rule_recomputes(call->rule) && !(call->program->graph.flags & RECOUP_COMPILED) &&
           !rc_is_untaped(call, option);
}

static inline int64_t rc_scaled(const rc_call *call, int64_t bytes) {
    return call->scale == 1 || bytes <= 0 ? bytes : (int64_t)((double)bytes * call->scale);
}

#endif
