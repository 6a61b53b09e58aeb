/* Owning, checking and querying a recoup_graph. */
#ifndef RC_GRAPH_H
#define RC_GRAPH_H

#include "recoup.h"

/* Limits that keep sums of bytes and indices of points far from overflow. */
#define RC_MAX_BYTES (INT64_C(1) << 46)
#define RC_MAX_GRAPH_BYTES (INT64_C(1) << 48)
enum { RC_MAX_COUNT = 1 << 22, RC_MAX_CALLS = 1 << 14 };

recoup_status rc_graph_check(const recoup_graph *graph);
recoup_status rc_graph_copy(const recoup_graph *graph, recoup_graph *copy);
void rc_graph_clear(recoup_graph *graph);

uint64_t rc_graph_hash_sizes(const recoup_graph *graph);
uint64_t rc_graph_hash_backward(const recoup_graph *graph);

static inline const recoup_id *rc_op_inputs(const recoup_graph *graph, const recoup_op *op) {
    return graph->edges + op->first_edge;
}

static inline const recoup_id *rc_op_outputs(const recoup_graph *graph, const recoup_op *op) {
    return graph->edges + op->first_edge + op->input_count;
}

/* What holding a value adds to memory. */
static inline int64_t rc_own_bytes(const recoup_value *value) {
    return (value->flags & RECOUP_SHARED) ? 0 : value->bytes;
}

/* Whether a re-run of the block makes this value again, if it is saved. */
static inline bool rc_rerun_makes(const recoup_value *value) {
    return !(value->flags & (RECOUP_ARGUMENT | RECOUP_SHARED));
}

/* Whether a re-run can reuse this value from forward. A block that communicates reuses nothing,
 * because all ranks must start its re-run at the same ticket. */
static inline bool rc_is_reusable(const recoup_graph *graph, recoup_id id) {
    const recoup_value *value = &graph->values[id];
    return (value->flags & (RECOUP_REUSABLE | RECOUP_OVERWRITTEN)) == RECOUP_REUSABLE &&
           rc_rerun_makes(value) && !(graph->flags & RECOUP_COMMUNICATES);
}

#endif
