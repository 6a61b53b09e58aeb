/* The planner's entry for a step that is running, whose calls may belong to several models. */
#ifndef RC_PLAN_H
#define RC_PLAN_H

#include "plan/profile.h"
#include "plan/timeline.h"

/* Uses each call's own settings, and ignores the request's policy and kind of streaming. */
recoup_status rc_plan_new(const recoup_profile *profile, const recoup_request *request,
                          rc_plan **plan);

#endif
