/* Moves one value between the device, a tier and nowhere, and keeps the meter's count right. */
#ifndef RC_CELL_H
#define RC_CELL_H

#include "tape/tape.h"

/* Call it after changing a cell's buffers, or who else holds the value. */
void rc_cell_count(rc_tape *tape, recoup_id value);

/* Takes a reference to the model's own tensor. The cell must be empty. */
recoup_status rc_cell_hold(rc_tape *tape, recoup_id value, void *tensor);

/* Takes over `buffer`, which nothing else refers to, in place of the cell's. */
void rc_cell_adopt(rc_tape *tape, recoup_id value, void *buffer);
recoup_status rc_cell_copy(rc_tape *tape, recoup_id value);

/* Asks the host whether the buffer has been written to since the call ended. */
void rc_cell_look_for_write(rc_tape *tape, recoup_id value);

void rc_cell_release(rc_tape *tape, recoup_id value); /* from the device */
void rc_cell_empty(rc_tape *tape, recoup_id value);   /* from everywhere */

/* Starts offloading by the guide's route. With no route, also waits for the transfer. If no tier
 * takes the value, it stays on the device. */
void rc_cell_offload(rc_tape *tape, recoup_id value);

/* Ends an outgoing transfer, if there is one. If that failed, the value stays on the device. */
void rc_cell_settle_out(rc_tape *tape, recoup_id value);

/* Starts bringing an offloaded value back. If that fails, rc_cell_load retries and reports it. */
void rc_cell_prefetch(rc_tape *tape, recoup_id value);
recoup_status rc_cell_load(rc_tape *tape, recoup_id value);

/* Ends the outgoing transfers that are due by `now`. */
void rc_tape_settle_due(rc_tape *tape, rc_moment now);

/* Notes which values of a measured tape the model's code no longer holds. */
void rc_tape_poll(rc_tape *tape);

#endif
