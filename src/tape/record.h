/* Forward: builds the graph, and decides what to hold, as each thing is reported. The arguments
 * are those of the calls in recoup.h. */
#ifndef RC_RECORD_H
#define RC_RECORD_H

#include "tape/tape.h"

recoup_status rc_record_source(rc_tape *tape, void *tensor, int64_t bytes, uint32_t flags,
                               recoup_id *value);
recoup_status rc_record_before(rc_tape *tape, uint64_t name, recoup_op_kind kind,
                               const recoup_input *inputs, size_t input_count, bool *replayable);
recoup_status rc_record_after(rc_tape *tape, double flops, recoup_output *outputs,
                              size_t output_count);
recoup_status rc_record_save(rc_tape *tape, recoup_id value, void *tensor, bool is_hosts,
                             recoup_id *ticket);

/* Adds an operation that stands for whatever the block does next without reporting it. */
recoup_status rc_record_point(rc_tape *tape);

/* Frees a value whose ticket was dropped during forward, unless something else may need it. */
void rc_record_let_go(rc_tape *tape, recoup_id value);

#endif
