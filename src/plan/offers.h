/* An *offer* is an option that a call may take under given terms, with its cost for that call. */
#ifndef RC_OFFERS_H
#define RC_OFFERS_H

#include "plan/problem.h"

/* The simulator judges a choice; these terms only steer the search. */
typedef struct rc_terms {
    int64_t limit_bytes;
    int64_t window_bytes; /* left free for transfers beside each call that offloads */
    bool may_offload;
    bool may_rerun;      /* where it is a choice, and the block is not compiled */
    bool expects_stalls; /* assumes that compute waits for every transfer */
    int buckets;         /* the resolution of the search */
    double tier_price;   /* seconds for a byte of a tier: raised until the choice has room */
} rc_terms;

typedef struct rc_offer {
    int64_t need_bytes; /* at the call's peak, above what earlier calls keep */
    int64_t kept_bytes, tier_bytes;
    double seconds; /* that it adds to the step, with a guess at its stalls */
    double cost;    /* with the tiers' price; for the chooser to fill in */
    const rc_option *option;
} rc_offer;

typedef RC_LIST(rc_offer) rc_offers;

/* The memory that a call needs with this option, above what earlier calls keep. */
int64_t rc_need_bytes(const rc_call *call, const rc_option *option);

/* Appends each call's offers, except any that another offer beats. `first` has room for each call
 * and one more, and is set to the index at which each call's offers start. */
recoup_status rc_offers_list(const rc_problem *problem, const rc_terms *terms, rc_offers *offers,
                             size_t *first);

#endif
