// One worker's place in the tree of a large group's roll calls. It joins its
// own row with its children's and sends them up, and passes tables down. It
// never reduces or judges them, so every worker ends with the same table as if
// each had sent it its row.
//
// Worker 0 is the root, and a subtree is a range of workers that starts with
// its own root. So to join rows is to append them.
//
// A RowExchange owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/frame.h"

namespace muster::collectives {

class RowTree {
 public:
  // Both must outlive it.
  RowTree(const GroupView& view, Outbox& outbox);

  // This worker's own.
  void Add(const Row& row);
  // The error is for a frame that no sound peer would have sent.
  absl::Status Receive(int worker, Relay relay);
  // Returns whether there was anything to send.
  bool Flush();

  // The next that has come, whole.
  std::optional<JoinedRows> TakeTable();
  // Hands on the other workers' rows, up to an error.
  absl::Status Split(const JoinedRows& table,
                     absl::FunctionRef<absl::Status(int, Row)> sink) const;

 private:
  // This worker itself, a child, or the parent.
  struct Source {
    int worker = 0;
    int replicas = 0;  // In what it sends for each call.
    std::optional<JoinedRows> unfinished;
    int64_t waiting_bytes = 0;
  };

  int CountReplicas(int begin, int end) const;
  // Returns the call's rows, once this was their last piece.
  absl::StatusOr<std::optional<JoinedRows>> Collect(Source& source,
                                                    JoinedRows piece) const;
  void Enqueue(int place, JoinedRows rows);
  void OnTable(JoinedRows table);
  void Send(const std::vector<JoinedRows>& calls,
            absl::Span<const Source> receivers);

  const GroupView& view_;
  Outbox& outbox_;
  std::vector<Source> parts_;  // This worker, and then its children.
  std::optional<Source> parent_;

  // By key and part: the rows of calls that some other part has yet to bring.
  std::map<std::optional<int64_t>, std::vector<std::deque<JoinedRows>>> queues_;
  std::vector<JoinedRows> going_up_;
  std::vector<JoinedRows> going_down_;
  std::deque<JoinedRows> tables_;
};

}  // namespace muster::collectives
