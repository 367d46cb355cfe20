/* Memory that shows when the library goes beyond a 1.2 structure. */
#ifndef GUARDS_H
#define GUARDS_H

#include "fixture.h"

void *between_guard_bytes(size_t size);
void *before_unmapped_page(const void *bytes, size_t size);

/* An output, filled with the guard byte. The bytes around it are checked when the test ends. */
#define GUARDED(type) ((type *)between_guard_bytes(sizeof(type)))
/* A copy of an input. Reading beyond it ends the test. */
#define BOUNDED(value) ((typeof(value) *)before_unmapped_page(&(value), sizeof(value)))

bool is_untouched(const void *bytes, size_t size);

#endif
