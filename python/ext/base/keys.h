/* The thread's dispatch keys. recoup/_pytorch/keys.py says which are borrowed, and why. */
#ifndef RECOUP_KEYS_H
#define RECOUP_KEYS_H

#include "ext/base/binding.h"

/* Has operations come to the extension, or not. Returns whether they did before. */
bool keys_switch(bool on);

/* Has factories come to the extension until the next switch, whether or not the rest do. */
void keys_include_factories(void);

/* Returns whether the key was excluded before. */
bool keys_exclude(uint16_t key, bool excluded);

/* The same, for the key that makes an alias share its version counter. */
bool keys_exclude_views(bool excluded);

int add_key_functions(PyObject *module);

#endif
