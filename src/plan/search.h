/* Finds the best fates for the values of a step, once it is settled where its weights are. */
#ifndef RC_SEARCH_H
#define RC_SEARCH_H

#include "plan/slots.h"

/* `placement` may be NULL. Neither the request nor the plan counts the placed weights' memory. */
recoup_status rc_search(const recoup_profile *profile, const recoup_request *request,
                        const rc_placement *placement, rc_plan **plan);

#endif
