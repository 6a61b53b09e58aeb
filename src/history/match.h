/* Finds the trace that a step resembles, and scales it to the step's sizes. */
#ifndef RC_MATCH_H
#define RC_MATCH_H

#include "history/trace.h"

/* The part of a step that has run so far. Levels that it has not measured are RC_NO_BYTES. */
typedef struct rc_beginning {
    const rc_call *calls;
    size_t count;
    const rc_call *entering; /* a call that is about to begin, or NULL */
    int64_t lead_in_bytes;
    bool may_scale; /* if not, only a trace with the same calls and sizes will do */
} rc_beginning;

/* Returns NULL if no trace will do. */
rc_trace *rc_match_trace(const rc_traces *traces, const rc_beginning *step);

/* Fills `forecast` with the calls so far as they were, and the rest as `trace` suggests.
 * `*is_exact` says whether the step has matched the trace exactly so far. */
recoup_status rc_match_forecast(const rc_trace *trace, const rc_beginning *step,
                                const rc_programs *programs, const recoup_device *device,
                                recoup_profile *forecast, bool *is_exact);

static inline bool rc_same_block(const rc_call *a, const rc_call *b) {
    return a->client == b->client && a->measured.block == b->measured.block;
}

static inline bool rc_same_input(const rc_call *a, const rc_call *b) {
    return a->key == b->key && a->accumulating == b->accumulating;
}

/* Whether `traced` is like `call`, and none of its arguments is smaller. */
bool rc_covers(const rc_call *traced, const rc_call *call);

/* Among the traces whose plans smaller steps may borrow (step/pace.c), the smallest first call for
 * which rc_covers holds; or NULL. */
const rc_call *rc_match_cover(const rc_traces *traces, const rc_call *call);

#endif
