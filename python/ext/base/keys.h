/* The thread's dispatch keys. recoup/_pytorch/keys.py says which are borrowed, and why. */
#ifndef RECOUP_KEYS_H
#define RECOUP_KEYS_H

#include "ext/base/binding.h"

/* Turns on or off the keys that send this thread's operations to the extension. Returns whether
 * they were on. */
bool keys_switch(bool on);

/* Sends factory functions such as torch.empty to the extension until the next keys_switch, even if
 * other operations do not come. */
void keys_include_factories(void);

/* Returns whether the key was excluded before. */
bool keys_exclude(uint16_t key, bool excluded);

/* The same, for the key that makes an alias share its version counter. */
bool keys_exclude_views(bool excluded);

int add_key_functions(PyObject *module);

#endif
