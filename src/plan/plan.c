#include "plan/plan.h"

#include "base/error.h"
#include "plan/streaming.h"

static recoup_status check_streaming(const recoup_request *request) {
    const recoup_streaming *streaming = &request->streaming;
    if (streaming->slots < 0 || streaming->slots > RECOUP_MAX_SLOTS)
        return rc_fail(RECOUP_INVALID, "there can be up to %d slots, not %d", RECOUP_MAX_SLOTS,
                       streaming->slots);
    if (streaming->has_home &&
        (streaming->home_link < 0 || (size_t)streaming->home_link >= request->link_count))
        return rc_fail(RECOUP_INVALID, "the weights' home is behind link %d, which is not there",
                       streaming->home_link);
    return RECOUP_OK;
}

recoup_status rc_plan_new(const recoup_profile *profile, const recoup_request *request,
                          rc_plan **plan) {
    RC_TRY(check_streaming(request));
    return rc_streaming_plan(profile, request, plan);
}

static bool is_within(double number, double low, double high) {
    return number >= low && number <= high;
}

static recoup_status check_request(const recoup_request *request) {
    RC_TRY(rc_policy_check(&request->policy));
    if (request->limit_bytes < 0 || request->limit_bytes > INT64_MAX / 8)
        return rc_fail(RECOUP_INVALID, "the limit is out of range");
    if ((unsigned)request->streaming.kind > RECOUP_STREAM_ALL)
        return rc_fail(RECOUP_INVALID, "there is no kind of streaming %d",
                       (int)request->streaming.kind);
    if (!is_within(request->record_seconds, 0, 1e3))
        return rc_fail(RECOUP_INVALID, "the time to record an operation is out of range");
    if (request->link_count > RECOUP_MAX_TIERS)
        return rc_fail(RECOUP_INVALID, "there are more than %d links", RECOUP_MAX_TIERS);
    for (size_t i = 0; i < request->link_count; i++) {
        const recoup_link *link = &request->links[i];
        if (!is_within(link->out_bytes_per_second, 1, 1e18) ||
            !is_within(link->in_bytes_per_second, 1, 1e18) ||
            !is_within(link->latency_seconds, 0, 1e3) ||
            !is_within(link->compute_seconds_per_byte, 0, 1))
            return rc_fail(RECOUP_INVALID, "link %zu: a rate is out of range", i);
    }
    return RECOUP_OK;
}

recoup_status recoup_plan_new(recoup_profile *profile, const recoup_request *request,
                              recoup_plan **plan) {
    static const rc_weights_rule weights[] = {[RECOUP_STREAM_NONE] = RC_WEIGHTS_IGNORED,
                                              [RECOUP_STREAM_AUTO] = RC_WEIGHTS_PLANNED,
                                              [RECOUP_STREAM_ALL] = RC_WEIGHTS_STREAMED};
    if (!profile || !request || !plan) return rc_fail(RECOUP_INVALID, "an argument is NULL");
    RC_TRY(check_request(request));
    for (size_t i = 0; i < profile->calls.count; i++) {
        rc_call *call = &profile->calls.at[i];
        call->rule = rc_policy_rule(&request->policy, call->measured.block, call->measured.index);
        call->tiers = (1U << request->link_count) - 1;
        call->vote = RC_VOTE_OPEN;
        call->weights = weights[request->streaming.kind];
    }
    rc_plan *made = NULL;
    RC_TRY(rc_plan_new(profile, request, &made));
    *plan = &made->shown;
    return RECOUP_OK;
}
