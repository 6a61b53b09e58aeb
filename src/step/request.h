/* Puts the clients' settings into the form that the planner takes. */
#ifndef RC_REQUEST_H
#define RC_REQUEST_H

#include "step/state.h"

/* Sets each call's rule, vote and tiers from its client, and lists those tiers in `links`. */
void rc_request_for(const recoup_ledger *ledger, recoup_profile *profile, rc_links *links);
void rc_links_clear(rc_links *links);

/* Sets each call's `weight_bytes` from its client. rc_request_for does so too. */
void rc_request_weigh(const recoup_ledger *ledger, recoup_profile *profile);

/* The link that the client's weights come over, added to `request` unless it is a tier's. Returns
 * RECOUP_NONE if there is no room for another. `request` is that of `links`, or a copy. */
int32_t rc_request_home(const recoup_client *client, const rc_links *links,
                        recoup_request *request);

/* Plans the values, beside the traffic of the weights that are streamed now. */
recoup_status rc_request_plan(const recoup_ledger *ledger, const recoup_profile *profile,
                              const rc_links *links, rc_plan **plan);

/* The tightest limit among the clients that `profile` involves, or 0 for the floor. Clients that
 * have not joined the step yet are taken to start where `leader` did. */
int64_t rc_request_limit_bytes(const recoup_client *leader, const recoup_profile *profile);

#endif
