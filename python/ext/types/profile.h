/* Profiles and plans, to and from the plain Python data that recoup.profiles works with. */
#ifndef RECOUP_EXT_PROFILE_H
#define RECOUP_EXT_PROFILE_H

#include "ext/base/binding.h"

/* A dict of "graphs", "calls" and "lead_in_bytes", as Planner takes it. */
PyObject *profile_to_dict(const recoup_profile *profile);

/* Returns NULL with an exception set: ValueError for graphs or calls that are not sound. */
recoup_profile *profile_from_dict(PyObject *data);

/* A converter for "O&", from (kind, share, n_layer). */
int parse_policy(PyObject *triple, void *policy);

#endif
