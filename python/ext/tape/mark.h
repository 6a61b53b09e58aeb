/* The kernel of the dispatch key that marks streamed weights. While their block runs they lie in a
 * slot, and an operator on them needs nothing more. Any other use goes to _weights/touch.py. */
#ifndef RECOUP_MARK_H
#define RECOUP_MARK_H

#include "ext/base/binding.h"

int add_mark_functions(PyObject *module);

#endif
