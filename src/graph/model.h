/* Estimates that stand in for what has not been measured yet. */
#ifndef RC_MODEL_H
#define RC_MODEL_H

#include "recoup.h"

/* An operation's time from its FLOPs and the bytes that it touches. */
double rc_model_op_seconds(const recoup_graph *graph, const recoup_op *op,
                           const recoup_device *device);

/* Replaces the events with the usual backward: tickets in reverse, and a gradient for each value
 * from its last use back to its birth. */
recoup_status rc_model_backward(recoup_graph *graph);

/* Gives each event twice the time of the forward operations that it differentiates. */
void rc_model_event_seconds(recoup_graph *graph);

/* How much larger `graph` is than `donor`, which has the same structure. */
double rc_model_growth(const recoup_graph *graph, const recoup_graph *donor);

/* Copies the donor's backward events and measured times, scaled to `graph`'s sizes. */
recoup_status rc_model_from_donor(recoup_graph *graph, const recoup_graph *donor,
                                  const recoup_device *device);

#endif
