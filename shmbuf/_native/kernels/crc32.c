#include "crc32.h"

crc32_function *crc32_of;
