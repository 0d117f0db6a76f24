// The engine's C++ interface. docs/cpp.md shows its use.
#pragma once

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"
#include "hashbag/cpu/simd.h"
#include "hashbag/exchange/client.h"
#include "hashbag/exchange/owner.h"
#include "hashbag/serving/file.h"
#include "hashbag/serving/writer.h"
#include "hashbag/store/assignment.h"
#include "hashbag/store/step.h"
#include "hashbag/store/store.h"
#include "hashbag/store/transfer.h"
