/* The end of a call's forward. The tape's owner may choose a re-run between these functions. */
#ifndef RC_CLOSE_H
#define RC_CLOSE_H

#include "tape/tape.h"

/* Completes the graph and its signature. */
void rc_tape_close(rc_tape *tape, const recoup_exit *exit);

/* Frees what backward will not need. */
recoup_status rc_tape_trim_to_needs(rc_tape *tape);

#endif
