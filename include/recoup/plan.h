/* Graphs, profiles and plans: what is needed to plan a step without running it. recoup.h includes
 * this, and states the rules on threads and ownership. */
#ifndef RECOUP_PLAN_H
#define RECOUP_PLAN_H

#include "status.h"

#ifdef __cplusplus
extern "C" {
#endif

/* --- Graphs ---------------------------------------------------------------------------------- */

typedef int32_t recoup_id;
#define RECOUP_NONE (-1)

enum recoup_value_flag {
    RECOUP_ARGUMENT = 1,    /* passed to the block */
    RECOUP_SHARED = 2,      /* something else keeps it alive, so holding it is free */
    RECOUP_OVERWRITTEN = 4, /* a later version takes over its memory */
    RECOUP_NEEDS_GRAD = 8,
    /* A re-run can take this value instead of computing it. It skips an operation if it is handed
     * all of that operation's reusable outputs. */
    RECOUP_REUSABLE = 16,
};

/* One version of one storage. A point in forward is the index of the operation that runs next. */
typedef struct recoup_value {
    int64_t bytes;
    recoup_id maker;    /* the operation that can make it again; RECOUP_NONE if it is opaque */
    recoup_id replaces; /* the version that it overwrote, or RECOUP_NONE */
    int32_t born_at, first_use_at, last_use_at;
    int32_t dies_at; /* from here on, only recoup could be holding it */
    uint32_t flags;
} recoup_value;

typedef enum recoup_op_kind {
    RECOUP_OP_OTHER,
    RECOUP_OP_MATMUL,
    RECOUP_OP_ATTENTION,
    RECOUP_OP_CONVOLUTION,
    RECOUP_OP_COLLECTIVE,
    RECOUP_OP_REDUCE_SCATTER,
    RECOUP_OP_DYNAMIC, /* what follows it may depend on the data */
} recoup_op_kind;

typedef struct recoup_op {
    int32_t first_edge, input_count, output_count; /* its inputs, then its outputs */
    int32_t kind;
    double flops, seconds;
    int64_t workspace_bytes;
    int64_t peak_bytes; /* above `forward_level_bytes`, without what only recoup holds */
} recoup_op;

typedef struct recoup_save {
    recoup_id value;
    int32_t saved_at;
} recoup_save;

typedef enum recoup_event_kind {
    RECOUP_EVENT_USE,
    RECOUP_EVENT_DROP,
    RECOUP_EVENT_EARLY_DROP, /* before the block's backward began */
} recoup_event_kind;

/* Backward's use or drop of a ticket, with the time and memory until the next event. */
typedef struct recoup_event {
    recoup_id save;
    int32_t kind;
    double seconds;
    int64_t level_bytes, peak_bytes; /* above `backward_level_bytes`, as for an operation */
} recoup_event;

enum recoup_graph_flag {
    RECOUP_RERUNNABLE = 1,   /* the host can run the whole block again */
    RECOUP_COMPILED = 2,     /* its operations cannot be seen */
    RECOUP_COMMUNICATES = 4, /* running it again would involve other ranks */
    RECOUP_RETAINED = 8,     /* its tickets outlive backward */
};

/* What one call of a block does, forward and backward. */
typedef struct recoup_graph {
    recoup_value *values;
    recoup_op *ops;
    recoup_id *edges;
    recoup_save *saves;
    recoup_event *events;
    int32_t value_count, op_count, edge_count, save_count, event_count;
    uint32_t flags;
} recoup_graph;

/* --- Plans ----------------------------------------------------------------------------------- */

typedef enum recoup_policy_kind {
    RECOUP_POLICY_AUTO,
    RECOUP_POLICY_NONE,
    RECOUP_POLICY_FULL,
    RECOUP_POLICY_OPS,
    RECOUP_POLICY_BLOCK_SKIP,
    RECOUP_POLICY_FRACTION,
    RECOUP_POLICY_OFFLOAD,
    RECOUP_POLICY_FULL_OFFLOAD,
} recoup_policy_kind;

typedef struct recoup_policy {
    recoup_policy_kind kind;
    double share;    /* fraction and both offload policies: from 0 to 1 */
    int32_t n_layer; /* block_skip: at least 1 */
} recoup_policy;

typedef enum recoup_fate {
    RECOUP_RECOMPUTE, /* at most once; also the fate of what backward never needs */
    RECOUP_KEEP,
    RECOUP_OFFLOAD,
    RECOUP_RECOMPUTE_EACH, /* anew for each use, which lowers the peak */
} recoup_fate;

/* One call of a block in a step. Bytes count from the step's start, without what recoup holds. */
typedef struct recoup_call {
    int32_t graph;
    int32_t block; /* its place among the model's blocks, from 0 */
    int32_t index; /* its place in its own list of blocks, such as a ModuleList */
    int64_t forward_level_bytes, backward_level_bytes;
    int64_t after_forward_bytes, after_backward_bytes; /* peaks until the next call */
    int64_t weight_bytes; /* the block's frozen weights that could be streamed */
} recoup_call;

/* The calls of one step, with their graphs: all that the planner knows of a model. */
typedef struct recoup_profile recoup_profile;

/* Checks and copies its arguments. `lead_in_bytes` is the peak before the first call. At most:
 *
 *     16,384        calls
 *     4,194,304     values, operations, edges, saves or events of one graph, each
 *     16,777,216    values, operations and events of all calls together
 *     64 TiB        in one value, and 256 TiB in one graph */
RECOUP_API recoup_status recoup_profile_new(const recoup_graph *graphs, size_t graph_count,
                                            const recoup_call *calls, size_t call_count,
                                            int64_t lead_in_bytes, recoup_profile **profile);
RECOUP_API void recoup_profile_free(recoup_profile *profile);
RECOUP_API int64_t recoup_profile_lead_in_bytes(const recoup_profile *profile);

/* Both return NULL for an index past the end. The result belongs to the profile. */
RECOUP_API const recoup_graph *recoup_profile_graph(const recoup_profile *profile, size_t index);
RECOUP_API const recoup_call *recoup_profile_call(const recoup_profile *profile, size_t index);

#define RECOUP_MAX_TIERS 4

/* What the planner knows of a tier. */
typedef struct recoup_link {
    size_t capacity_bytes;
    double out_bytes_per_second, in_bytes_per_second;
    double latency_seconds;          /* of one transfer, whatever its size */
    double compute_seconds_per_byte; /* what moving a byte one way takes from compute */
    /* Whether others need this memory too, so that plans take it only to save time. The last
     * `scarce_bytes` are taken only to reach the floor, or where a GiB saves 0.5% of a step. */
    bool frugal;
    size_t scarce_bytes;
} recoup_link;

typedef enum recoup_streaming_kind {
    RECOUP_STREAM_NONE, /* weights are part of what is held at the step's start */
    RECOUP_STREAM_AUTO,
    RECOUP_STREAM_ALL, /* all weights that have a home */
} recoup_streaming_kind;

/* A streamed block's weights have a home off the device, and come into a slot for each use. They
 * are fetched whole as soon as a slot is free, unless a slot still holds them.
 *
 * With streaming, the step's start holds none of the calls' `weight_bytes`: the limit and the
 * plan's peak include the slots and the weights that stay on the device. */
typedef struct recoup_streaming {
    recoup_streaming_kind kind;
    /* Whether the weights are in the tier of `home_link` already, and take none of its capacity. If
     * not, each streamed block takes room in the first link that has enough. */
    bool has_home;
    int32_t home_link;
    int32_t slots; /* 0 leaves it to the planner */
} recoup_streaming;

/* One slot computes while the other fills. A third evens out blocks of unlike speed. */
#define RECOUP_DEFAULT_SLOTS 2
#define RECOUP_MAX_SLOTS 8

typedef struct recoup_request {
    recoup_policy policy;
    int64_t limit_bytes;                 /* above the step's start; 0 asks for the floor */
    recoup_link links[RECOUP_MAX_TIERS]; /* in order of preference */
    size_t link_count;
    recoup_streaming streaming;
    bool frugal; /* the limit is automatic, so spend no memory on a negligible gain in time */
    /* What recording one operation adds to the step. Above 0, a block is re-run where that is
     * cheaper than recording and replaying it; at 0, only where the limit needs it. */
    double record_seconds;
} recoup_request;

typedef struct recoup_bytes {
    int64_t kept_bytes, recomputed_bytes, offloaded_bytes;
} recoup_bytes;

typedef struct recoup_call_plan {
    const uint8_t *fates; /* a recoup_fate for each value of the call's graph */
    bool rerun;
    bool untaped;  /* the plan counts on its operations not being recorded */
    bool streamed; /* whether its block's weights are streamed */
    recoup_bytes bytes;
    double replay_seconds;
} recoup_call_plan;

typedef struct recoup_transfer {
    int32_t call;
    recoup_id value;
    int32_t tier; /* RECOUP_NONE if no tier had room, so the value stays on the device */
    int64_t bytes;
    double out_from_seconds, out_until_seconds, in_from_seconds, in_until_seconds;
} recoup_transfer;

/* A block's weights on their way into a slot. */
typedef struct recoup_load {
    int32_t call; /* the first call that needs these weights */
    int32_t tier;
    int64_t bytes;
    double from_seconds, until_seconds;
} recoup_load;

/* One stretch of the simulated step. */
typedef struct recoup_point {
    int32_t call;
    int64_t bytes;
    double from_seconds, stall_seconds; /* compute first waits, then works until the next point */
} recoup_point;

/* A plan, and what the simulator predicts for it. Read it, and free it with recoup_plan_free. */
typedef struct recoup_plan {
    bool fits; /* if not, this is the plan with the lowest peak */
    int64_t peak_bytes;
    int32_t peak_call; /* RECOUP_NONE if the peak comes before the first call */
    bool peak_in_backward;
    double seconds, plain_seconds, replay_seconds, stall_seconds, replay_flops;
    recoup_bytes bytes;
    int64_t tier_bytes[RECOUP_MAX_TIERS]; /* including weights' homes that take capacity */
    int32_t weight_slots;
    int64_t staying_bytes, slot_bytes; /* of weights, on the device throughout the step */
    int64_t streamed_bytes;            /* of all loads */
    recoup_call_plan *calls;
    recoup_transfer *transfers;
    recoup_load *loads;
    recoup_point *points;
    size_t call_count, transfer_count, load_count, point_count;
} recoup_plan;

/* The profile is not const because it caches search results for the next plan. The plan does not
 * refer to the profile. Equal requests get equal plans, and any limit at or above the floor fits.
 * Planning needs no device, and does no I/O. */
RECOUP_API recoup_status recoup_plan_new(recoup_profile *profile, const recoup_request *request,
                                         recoup_plan **plan);
RECOUP_API void recoup_plan_free(recoup_plan *plan);

#ifdef __cplusplus
}
#endif
#endif
