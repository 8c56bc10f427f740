// Groups of calls. A call outside ncclGroupStart and ncclGroupEnd is a group of its own.
#pragma once

#include "nccl/communicator.h"

namespace sim::nccl {

Result submit(Communicator* communicator, const void* stream, const Collective& collective);
Result submit(Communicator* communicator, const void* stream, const std::vector<Flow>& messages);

}  // namespace sim::nccl
