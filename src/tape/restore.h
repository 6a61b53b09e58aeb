/* Backward: serves and drops tickets. Each `ticket` must be one that the tape has. */
#ifndef RC_RESTORE_H
#define RC_RESTORE_H

#include "tape/tape.h"

/* The tape owns `*buffer`. `retain` says that the tickets will outlive this backward pass. */
recoup_status rc_tape_restore(rc_tape *tape, recoup_id ticket, bool retain, void **buffer);
bool rc_tape_is_read_later(rc_tape *tape, recoup_id ticket, recoup_id first, recoup_id last);
void rc_tape_drop(rc_tape *tape, recoup_id ticket);

static inline bool rc_tape_can_put_back(const rc_tape *tape, recoup_id ticket) {
    return tape->phase == RC_RETAINED && tape->tickets.at[ticket].state < RC_TICKET_PUT_BACK;
}

/* Frees what dropping the ticket would, except for what the next pass has to start from. */
void rc_tape_put_back(rc_tape *tape, recoup_id ticket);

/* For a tape whose call is over and whose tickets are gone: releases all of the host's objects. */
void rc_tape_retire(rc_tape *tape);

/* Detaches the tape from its step: ends its transfers, and frees what it can restore again. */
void rc_tape_leave_step(rc_tape *tape);

#endif
