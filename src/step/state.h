/* The structs behind recoup.h's ledgers, clients and tapes. Only step/ sees them. */
#ifndef RC_STATE_H
#define RC_STATE_H

#include "history/rise.h"
#include "history/timing.h"
#include "history/trace.h"
#include "recoup/weights.h"
#include "tape/shed.h"

typedef struct rc_block {
    rc_rerun_vote vote;
    rc_writes writes;
    int64_t weight_bytes;
    bool is_streamed;
    bool can_checkpoint; /* as the tensor library last said */
    uint64_t structure;  /* of its latest measured call, or 0 */
    bool was_added;      /* after the client was made, so its number says nothing of its place */
} rc_block;

/* A *gap* is a part of the step in which the user's code runs outside the blocks. */
typedef enum rc_gap_kind {
    RC_AFTER_CALL,
    RC_AFTER_MODEL, /* the loss, and all else until the next call or the next backward */
    RC_AFTER_BACKWARD,
    RC_AFTER_MODELS_BACKWARD,
    RC_GAP_KINDS,
} rc_gap_kind;

/* One model's part in a ledger's steps. */
struct recoup_client {
    int references;        /* the tensor library's, and one for each call */
    recoup_ledger *ledger; /* a reference */
    uint64_t id;
    recoup_policy policy;
    recoup_budget budget;
    rc_tiers tiers;
    RC_LIST(rc_block *) blocks; /* each stays where it is, as tapes point into it */
    recoup_weights weights;     /* without its arrays, which are in `blocks` */

    uint64_t joined; /* the latest step that it took part in */
    recoup_start start;
    uint64_t measure_until; /* a step's number */

    /* What its steps have needed, at any shape: */
    rc_rises rises[RC_GAP_KINDS];
    int64_t backward_excess_bytes; /* the most that a call's backward has exceeded its program's */

    /* See admit.c: */
    bool budget_is_met;
    bool may_shrink; /* the user has had reason to pass smaller inputs since its last step */
    int64_t finished_input_bytes;
    int64_t first_peak_bytes;   /* the peak of a step with no plan, which a restart would repeat */
    int64_t worst_excess_bytes; /* over the budget, that the user has been told of */
    recoup_shortfall shortfall;
    bool is_over_budget_due, was_told_of_tier;

    recoup_stats stats;
    RC_LIST(recoup_bytes) block_bytes;
};

/* One call of a block: its tape, and what the step knows and measures of it. */
struct recoup_tape {
    int references;        /* one until it has retired, and one while it is in the step */
    recoup_client *client; /* a reference */
    recoup_ledger *ledger;
    rc_tape tape;
    rc_call info;     /* as in a profile; its program is set when it ends, if that is known */
    size_t number;    /* among the step's calls */
    bool begins_pass; /* the first call in a forward of its model */
    bool has_begun;   /* its arguments are recorded, and it has begun to compute */
    bool is_timed, has_backward;
    double expected_scale; /* its expected size, relative to its guide's program */
    int64_t size_bytes;    /* of the hidden state, which stands for its shape */
    rc_drop cheapest;
    int64_t cheapest_at_bytes; /* what the tape held when `cheapest` was found */
    int32_t events_seen;
    int64_t entry_level_bytes, entry_peak_bytes; /* the peak before its first operation */
    /* Device memory that the tensor library spends on recording this call, until it retires. */
    int64_t record_bytes;
    rc_marks marks;
    rc_guide lean; /* for later calls like it, while the step has no plan */
    bool was_rerun_by_host;
    recoup_way boldest_way, planned_way, way;
    int64_t saved_bytes;        /* what a call without a tape saves beyond its arguments */
    int64_t hosts_bytes;        /* how much of that the tensor library holds */
    recoup_tape *older, *newer; /* among the ledger's `lingering` */
};

static inline bool rc_is_in_step(const recoup_tape *call) { return call->tape.meter != NULL; }

/* A *stretch* is the time from one call into the engine to the next. Its kind says where its peak
 * is stored. */
typedef enum rc_stretch_kind {
    RC_UNFILED, /* the engine's own work, or a step that is not being measured */
    RC_LEAD_IN,
    RC_IN_OPERATION,
    RC_AFTER_FORWARD,
    RC_IN_EVENT,
} rc_stretch_kind;

typedef struct rc_stretch {
    rc_stretch_kind kind;
    recoup_tape *call;
} rc_stretch;

/* A plan's request, and the tiers behind its links. */
typedef struct rc_links {
    recoup_tier *tiers[RECOUP_MAX_TIERS]; /* references */
    recoup_request request;
} rc_links;

/* What the step is expected to do, and the plan for that. All zero if nothing is expected. */
typedef struct rc_forecast {
    rc_trace *trace; /* that the forecast is made from */
    recoup_profile profile;
    rc_plan *plan;
    rc_links links;
    bool is_exact; /* so far the step is just like the trace */
    bool is_new;   /* no step has followed the plan before */
    bool is_untaped;
    size_t next_fetch;
} rc_forecast;

typedef struct rc_gap {
    const recoup_tape *call; /* the call before the gap; NULL inside a block */
    rc_gap_kind kind;
    int64_t level_bytes; /* when the engine was last called */
    int64_t rise_bytes;  /* the largest rise from one call into the engine to the next */
} rc_gap;

typedef enum rc_step_phase { RC_BETWEEN_STEPS, RC_IN_FORWARD, RC_IN_BACKWARD } rc_step_phase;

typedef struct rc_step_state {
    uint64_t number;
    rc_step_phase phase;
    RC_LIST(recoup_tape *) calls; /* references */
    recoup_tape *current;         /* in backward */
    size_t first_sending;         /* no earlier call has an outgoing transfer */
    rc_forecast forecast;
    uint64_t failed_transfers; /* the device's count when the forecast was made */
    int passes;                /* calls of its models */
    int scaled_plans;
    bool matches_no_past_step; /* so there is no use in looking again */
    bool is_borrowing;         /* it follows the plan of a larger step, and is not measured */
    bool is_forecast_over;     /* the forecast exceeds the limit, so the step runs lean */

    /* See guard.c. Without a budget the first two are INT64_MAX, and for "min" the limit is 0. */
    int64_t limit_bytes, alarm_bytes;
    int64_t transfer_room_bytes; /* for values in transfer, in a guarded step */
    int64_t reserve_bytes;       /* held beyond the plan */
    int64_t loss_bytes;
    rc_gap gap;
    bool is_guarded, has_shed;

    rc_meter meter;
    rc_stretch stretch;
    bool is_measuring;
    bool is_spoiled; /* nothing can be learnt from it */
    int64_t held_bytes, lead_in_bytes;
    double began_seconds, plan_seconds;
} rc_step_state;

/* The clock's marks in the last timed step: see pace.c. `end` is set until they have been read. */
typedef struct rc_laps {
    rc_clock *clock; /* NULL until it is needed */
    uint64_t step_number;
    rc_intervals pauses; /* in the step's calls, when the CPU launches no kernel */
    double op_count;     /* of those calls */
    int32_t end;
    bool is_settled;     /* the step followed a plan of its own */
    bool has_recomputed; /* by a plan that it borrowed */
} rc_laps;

struct recoup_ledger {
    int references; /* the tensor library's, and one for each client */
    rc_device device;
    RC_LIST(recoup_client *) clients; /* that the tensor library has not freed */
    uint64_t clients_made;
    rc_step_state step;
    recoup_tape *revisited; /* the call outside the step that backward used last, or NULL */
    recoup_tape *lingering; /* the newest call that has outlived its step: see lingering.h */
    recoup_stats stats;
    int64_t alarm_bytes; /* as last passed to `set_alarm` */

    rc_programs programs;
    rc_traces traces;
    rc_timed_calls timed_calls;
    rc_laps laps;
};

/* Sets the call's `hosts_bytes`, and counts them as held, like the values of its tape. */
void rc_call_count_hosts(recoup_tape *call, int64_t bytes);

/* Has the tensor library drop the saved tensors of a call without a tape, which will be re-run
 * instead. Returns the bytes freed. */
int64_t rc_call_shed_hosts(recoup_tape *call);

void rc_call_release(recoup_tape *call);
void rc_client_release(recoup_client *client);

/* NULL if the tensor library has freed that client. */
recoup_client *rc_client_find(const recoup_ledger *ledger, uint64_t id);

static inline rc_block *rc_block_of(const recoup_tape *call) {
    return call->client->blocks.at[call->info.measured.block];
}

static inline rc_date rc_today(const recoup_ledger *ledger) {
    return (rc_date){ledger->step.number, ledger->programs.changes};
}

/* In debug builds, each public call ends by asserting that the step and its tapes agree. */
#ifdef NDEBUG
#define rc_check(ledger) ((void)(ledger))
#else
void rc_check(const recoup_ledger *ledger);
#endif

static inline recoup_status rc_checked(const recoup_ledger *ledger, recoup_status status) {
    rc_check(ledger);
    return status;
}

#endif
