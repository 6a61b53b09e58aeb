/* A trace is a step that has been seen and may come again: its profile, and a plan for it. */
#ifndef RC_TRACE_H
#define RC_TRACE_H

#include "history/programs.h"
#include "plan/plan.h"

/* When something happened: in which step, and after how many changes to the programs. */
typedef struct rc_date {
    uint64_t step_number, changes;
} rc_date;

/* What timing a trace's steps has shown: see step/pace.c. */
typedef struct rc_pace {
    bool is_known;
    int tried_steps;
    uint64_t timed_in;          /* a step's number */
    double usual_seconds;       /* of a step that was planned for the GPU's time alone */
    double record_seconds;      /* as in recoup_request; 0 unless the GPU waits for the CPU */
    double lent_record_seconds; /* the same for smaller steps; 0 if they cannot borrow the plan */
} rc_pace;

typedef struct rc_trace {
    recoup_profile profile;
    int measurements;
    uint64_t seen_in;   /* a step's number */
    int64_t held_bytes; /* at its start */
    int64_t
        lasting_bytes;   /* still there at its end: new gradients, which do not follow the shape */
    int64_t loss_bytes;  /* the highest rise after a model had returned */
    int64_t peak_bytes;  /* of the traced step, at the most */
    int64_t doubt_bytes; /* how far the true peak may be below what the levels say */
    int64_t correction_bytes; /* the most by which a step has exceeded the plan's peak */
    rc_plan *plan;            /* NULL while a step is following it */
    recoup_request planned_for;
    rc_date planned_on;
    rc_pace pace;
} rc_trace;

typedef RC_LIST(rc_trace *) rc_traces;

/* Takes over `trace`, and frees it on failure. It replaces an earlier trace of the same step or, if
 * the list is full, the least recently seen trace. */
recoup_status rc_traces_add(rc_traces *traces, rc_trace *trace);
void rc_trace_free(rc_trace *trace);

bool rc_trace_involves(const rc_trace *trace, uint64_t client);

/* Both concern the traces in which the client with this id has a call. */
rc_trace *rc_traces_latest(const rc_traces *traces, uint64_t client);
void rc_traces_forget(rc_traces *traces, uint64_t client);

/* Takes over `plan`, which may be NULL. */
void rc_trace_set_plan(rc_trace *trace, rc_plan *plan, const recoup_request *request, rc_date now);

/* Whether the trace's plan will do for `request`. */
bool rc_trace_plan_serves(const rc_trace *trace, const recoup_request *request, rc_date now);

#endif
