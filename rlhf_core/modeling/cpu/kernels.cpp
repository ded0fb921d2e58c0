// One unit, because reading the processor's header takes as long as compiling the kernels.
#include "adam.h"
#include "attention.h"
#include "decoding.h"
#include "logits.h"
#include "products.h"
#include "rows.h"
