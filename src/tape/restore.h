/* Backward: serves and drops tickets. Each `ticket` must be one that the tape has. */
#ifndef RC_RESTORE_H
#define RC_RESTORE_H

#include "tape/tape.h"

/* `*buffer` is the tape's. `retain` says that the tickets will outlive this backward pass. */
recoup_status rc_tape_restore(rc_tape *tape, recoup_id ticket, bool retain, void **buffer);
bool rc_tape_is_read_later(rc_tape *tape, recoup_id ticket, recoup_id first, recoup_id last);
void rc_tape_drop(rc_tape *tape, recoup_id ticket);

static inline bool rc_tape_can_put_back(const rc_tape *tape, recoup_id ticket) {
    return tape->phase == RC_RETAINED && tape->tickets.at[ticket].state < RC_TICKET_PUT_BACK;
}

/* Frees what dropping the ticket would, except for what the next pass has to start from. */
void rc_tape_put_back(rc_tape *tape, recoup_id ticket);

/* For a tape whose call is over and whose tickets are gone: lets go of all that is the host's. */
void rc_tape_retire(rc_tape *tape);

/* The tape lives on by itself, with no transfer under way and nothing that it can get back. */
void rc_tape_leave_step(rc_tape *tape);

#endif
