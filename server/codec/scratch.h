// A message that is made, used once and dropped. Its parts come from an arena
// that starts on the stack, where a list of tensors would otherwise cost two
// allocations for each. Moving from it copies. Thread-compatible.

#pragma once

#include <google/protobuf/arena.h>

#include <array>

namespace muster::server {

template <typename Message>
class Scratch {
 public:
  Message& operator*() { return *message_; }
  Message* operator->() { return message_; }

 private:
  alignas(8) std::array<char, 2048> first_block_;
  google::protobuf::Arena arena_{first_block_.data(), first_block_.size()};
  Message* const message_ = Message::default_instance().New(&arena_);
};

}  // namespace muster::server
