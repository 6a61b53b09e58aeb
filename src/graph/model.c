#include "graph/model.h"

#include "base/error.h"
#include "base/memory.h"
#include "graph/graph.h"

#define LAUNCH_SECONDS 3e-6

double rc_model_op_seconds(const recoup_graph *graph, const recoup_op *op,
                           const recoup_device *device) {
    int64_t bytes = 0;
    for (int32_t i = 0; i < op->input_count + op->output_count; i++)
        bytes += graph->values[graph->edges[op->first_edge + i]].bytes;
    double computing = op->flops / device->flops_per_second;
    double moving = (double)bytes / device->bytes_per_second;
    return LAUNCH_SECONDS + RC_MAX(computing, moving);
}

static int64_t largest_bytes(const recoup_graph *graph) {
    int64_t largest = 0;
    for (recoup_id id = 0; id < graph->value_count; id++)
        largest = RC_MAX(largest, graph->values[id].bytes);
    return largest;
}

/* The bytes of gradients alive at each point, as backward passes it. */
static int64_t *gradient_curve(const recoup_graph *graph) {
    int64_t *curve = NULL;
    if (!RC_NEW(curve, graph->op_count + 2)) return NULL;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        const recoup_value *value = &graph->values[id];
        if (!(value->flags & RECOUP_NEEDS_GRAD) || value->last_use_at < value->born_at) continue;
        curve[value->born_at] += value->bytes;
        curve[value->last_use_at + 1] -= value->bytes;
    }
    bool is_hidden = graph->edge_count == 0 || (graph->flags & RECOUP_COMPILED);
    if (is_hidden) curve[0] += 2 * largest_bytes(graph);
    for (int32_t point = 1; point <= graph->op_count; point++) curve[point] += curve[point - 1];
    return curve;
}

/* A save between two operations may belong to either. */
static int64_t gradients_at(const int64_t *curve, const recoup_graph *graph, recoup_id save) {
    int32_t point = graph->saves[save].saved_at;
    return RC_MAX(curve[point], curve[RC_MAX(point - 1, 0)]);
}

recoup_status rc_model_backward(recoup_graph *graph) {
    int64_t *curve = gradient_curve(graph);
    recoup_event *events = rc_calloc(2 * (size_t)graph->save_count, sizeof *events);
    if (!curve || !events) {
        rc_free(curve);
        rc_free(events);
        return rc_no_memory();
    }
    int32_t count = 0;
    for (recoup_id end = graph->save_count, first = 0; end > 0; end = first) {
        first = end - 1;
        int32_t point = graph->saves[first].saved_at;
        while (first > 0 && graph->saves[first - 1].saved_at == point) first--;
        int64_t peak_bytes = gradients_at(curve, graph, first);
        int64_t level_bytes = RC_MIN(curve[point], curve[RC_MIN(point + 1, graph->op_count)]);
        for (recoup_id save = first; save < end; save++)
            events[count++] = (recoup_event){save, RECOUP_EVENT_USE, 0, level_bytes, peak_bytes};
        for (recoup_id save = first; save < end; save++)
            events[count++] = (recoup_event){save, RECOUP_EVENT_DROP, 0, level_bytes, level_bytes};
    }
    rc_free(curve);
    rc_free(graph->events);
    graph->events = events;
    graph->event_count = count;
    rc_model_event_seconds(graph);
    return RECOUP_OK;
}

void rc_model_event_seconds(recoup_graph *graph) {
    int32_t done_from = graph->op_count;
    for (int32_t index = 0; index < graph->event_count; index++) {
        recoup_event *event = &graph->events[index];
        event->seconds = 0;
        if (event->kind == RECOUP_EVENT_EARLY_DROP) continue;
        bool is_last = index + 1 == graph->event_count;
        if (!is_last && event->kind == RECOUP_EVENT_USE && event[1].kind == RECOUP_EVENT_USE)
            continue;
        int32_t until = is_last ? 0 : graph->saves[event->save].saved_at;
        for (; done_from > until; done_from--)
            event->seconds += 2 * graph->ops[done_from - 1].seconds;
    }
}

static double ratio(double amount, double base) { return base > 0 ? amount / base : 1; }

double rc_model_growth(const recoup_graph *graph, const recoup_graph *donor) {
    double total = 0;
    double donor_total = 0;
    for (recoup_id id = 0; id < graph->value_count; id++) {
        total += (double)graph->values[id].bytes;
        donor_total += (double)donor->values[id].bytes;
    }
    double of_largest = ratio((double)largest_bytes(graph), (double)largest_bytes(donor));
    return RC_MAX(ratio(total, donor_total), of_largest);
}

/* Weights' gradients do not shrink with the input, so `bytes` falls by no more than the
 * activations' gradients are estimated to fall. */
static int64_t scale_bytes(int64_t bytes, double growth, int64_t modelled_change_bytes) {
    int64_t scaled = bytes > 0 ? (int64_t)((double)bytes * growth) : bytes;
    int64_t shifted = bytes + modelled_change_bytes;
    return RC_MIN(RC_MAX(scaled, shifted), RC_MAX_BYTES);
}

/* Returns how much slower the whole forward is than the donor's. */
static double scale_op_seconds(recoup_graph *graph, const recoup_graph *donor,
                               const recoup_device *device) {
    double total = 0;
    double donor_total = 0;
    for (recoup_id id = 0; id < graph->op_count; id++) {
        double work = ratio(rc_model_op_seconds(graph, &graph->ops[id], device),
                            rc_model_op_seconds(donor, &donor->ops[id], device));
        graph->ops[id].seconds = donor->ops[id].seconds * work;
        total += graph->ops[id].seconds;
        donor_total += donor->ops[id].seconds;
    }
    return ratio(total, donor_total);
}

recoup_status rc_model_from_donor(recoup_graph *graph, const recoup_graph *donor,
                                  const recoup_device *device) {
    int64_t *curve = gradient_curve(graph);
    int64_t *donor_curve = gradient_curve(donor);
    recoup_event *events = rc_duplicate(donor->events, donor->event_count, sizeof *events);
    bool allocated = curve && donor_curve && events;
    if (allocated) {
        double growth = rc_model_growth(graph, donor);
        double slowdown = scale_op_seconds(graph, donor, device);
        for (int32_t index = 0; index < donor->event_count; index++) {
            recoup_event *event = &events[index];
            int64_t change_bytes = gradients_at(curve, graph, event->save) -
                                   gradients_at(donor_curve, donor, event->save);
            event->level_bytes = scale_bytes(event->level_bytes, growth, change_bytes);
            event->peak_bytes = scale_bytes(event->peak_bytes, growth, change_bytes);
            event->seconds *= slowdown;
        }
        recoup_event *replaced = graph->events;
        graph->events = events;
        graph->event_count = donor->event_count;
        graph->flags |= donor->flags & RECOUP_RETAINED;
        events = replaced;
    }
    rc_free(events);
    rc_free(curve);
    rc_free(donor_curve);
    return allocated ? RECOUP_OK : rc_no_memory();
}
