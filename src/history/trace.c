#include "history/trace.h"

#include "base/error.h"

enum { MOST_TRACES = 64 };

/* A plan is made anew when the limit has grown, or a link's speed has changed, by these factors. */
#define LIMIT_TOLERANCE 1.02
#define RATE_TOLERANCE 1.5
enum { STEPS_BETWEEN_RATE_CHANGES = 3 };

void rc_trace_free(rc_trace *trace) {
    rc_profile_clear(&trace->profile);
    rc_plan_free(trace->plan);
    rc_free(trace);
}

static void remove_at(rc_traces *traces, size_t index) {
    rc_trace_free(traces->at[index]);
    traces->at[index] = traces->at[--traces->count];
}

static bool is_same_step(const recoup_profile *a, const recoup_profile *b) {
    if (a->calls.count != b->calls.count) return false;
    for (size_t i = 0; i < a->calls.count; i++) {
        const rc_call *left = &a->calls.at[i];
        const rc_call *right = &b->calls.at[i];
        if (left->client != right->client || left->measured.block != right->measured.block ||
            left->key != right->key || left->accumulating != right->accumulating ||
            !rc_same_sizes(left->program, right->program))
            return false;
    }
    return true;
}

recoup_status rc_traces_add(rc_traces *traces, rc_trace *trace) {
    size_t stalest = 0;
    for (size_t index = 0; index < traces->count; index++) {
        const rc_trace *old = traces->at[index];
        if (old->seen_in < traces->at[stalest]->seen_in) stalest = index;
        if (!is_same_step(&old->profile, &trace->profile)) continue;
        trace->measurements += old->measurements;
        remove_at(traces, index);
        break;
    }
    if (traces->count == MOST_TRACES) remove_at(traces, stalest);
    if (RC_PUSH(*traces, trace)) return RECOUP_OK;
    rc_trace_free(trace);
    return rc_no_memory();
}

bool rc_trace_involves(const rc_trace *trace, uint64_t client) {
    for (size_t i = 0; i < trace->profile.calls.count; i++)
        if (trace->profile.calls.at[i].client == client) return true;
    return false;
}

rc_trace *rc_traces_latest(const rc_traces *traces, uint64_t client) {
    rc_trace *latest = NULL;
    for (size_t index = 0; index < traces->count; index++) {
        rc_trace *trace = traces->at[index];
        if ((!latest || trace->seen_in > latest->seen_in) && rc_trace_involves(trace, client))
            latest = trace;
    }
    return latest;
}

void rc_traces_forget(rc_traces *traces, uint64_t client) {
    for (size_t index = traces->count; index-- > 0;)
        if (rc_trace_involves(traces->at[index], client)) remove_at(traces, index);
}

void rc_trace_set_plan(rc_trace *trace, rc_plan *plan, const recoup_request *request, rc_date now) {
    rc_plan_free(trace->plan);
    trace->plan = plan;
    trace->planned_for = *request;
    trace->planned_on = now;
}

static bool is_near(double a, double b) {
    return a <= b * RATE_TOLERANCE && b <= a * RATE_TOLERANCE;
}

static bool is_like(const recoup_link *a, const recoup_link *b) {
    return is_near(a->out_bytes_per_second, b->out_bytes_per_second) &&
           is_near(a->in_bytes_per_second, b->in_bytes_per_second) &&
           is_near((double)a->capacity_bytes, (double)b->capacity_bytes);
}

bool rc_trace_plan_serves(const rc_trace *trace, const recoup_request *request, rc_date now) {
    const recoup_request *old = &trace->planned_for;
    if (!trace->plan || trace->planned_on.changes != now.changes ||
        old->link_count != request->link_count || old->record_seconds != request->record_seconds)
        return false;
    const recoup_plan *plan = &trace->plan->shown;
    bool could_be_faster = !trace->plan->keeps_everything || plan->load_count;
    if (request->limit_bytes != old->limit_bytes) {
        bool fits = plan->peak_bytes <= request->limit_bytes;
        bool has_grown = (double)request->limit_bytes > (double)old->limit_bytes * LIMIT_TOLERANCE;
        if (fits ? has_grown && could_be_faster : plan->fits) return false;
    }
    bool follows_rates = could_be_faster && now.step_number >= trace->planned_on.step_number +
                                                                   STEPS_BETWEEN_RATE_CHANGES;
    for (size_t i = 0; i < request->link_count; i++)
        if ((size_t)plan->tier_bytes[i] > request->links[i].capacity_bytes ||
            (follows_rates && !is_like(&request->links[i], &old->links[i])))
            return false;
    return true;
}
