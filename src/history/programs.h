/* The programs that a device has run. Calls that do the same on the same sizes share a program, and
 * so its curve of memory over time. Each call stores only its *level*: the smallest offset that
 * lifts the shared curve above all of that call's measurements. */
#ifndef RC_PROGRAMS_H
#define RC_PROGRAMS_H

#include "plan/profile.h"

/* The first step includes warm-up, so everything is measured again in a second step. */
enum { RC_MEASUREMENTS = 2 };

typedef struct rc_programs {
    RC_LIST(rc_program *) all; /* references */
    uint64_t changes;          /* grows when anything changes that plans rest on */
} rc_programs;

/* What was measured of one call. Bytes in its graph count from the step's start. */
typedef struct rc_sample {
    const recoup_graph *graph;
    uint64_t step_number;
    rc_program *expected; /* what it was forecast to run, or NULL */
    uint64_t structure;
    const uint64_t *signatures;
    int64_t entry_level_bytes;
    bool has_backward;
} rc_sample;

/* After the call's forward: gives `call` its program. */
recoup_status rc_programs_learn_forward(rc_programs *programs, const rc_sample *sample,
                                        const recoup_device *device, rc_call *call);

/* After the step: sets the call's backward level, and changes its program if backward differed. */
recoup_status rc_programs_learn_backward(rc_programs *programs, const rc_sample *sample,
                                         rc_call *call);

/* If the program's backward is unmeasured, scales that of the nearest-sized program, if any. */
recoup_status rc_programs_borrow_backward(const rc_programs *programs, rc_program *program,
                                          const recoup_device *device);

/* The forward level of a call of `program`, from that call's `measured` peaks. */
int64_t rc_forward_level_bytes(const rc_program *program, const recoup_graph *measured);

void rc_programs_note_change(rc_programs *programs, rc_program *program);

/* Frees the programs that nothing else refers to. */
void rc_programs_prune(rc_programs *programs);

static inline bool rc_same_sizes(const rc_program *a, const rc_program *b) {
    return a->structure == b->structure && a->sizes == b->sizes &&
           a->accumulating == b->accumulating;
}

#endif
