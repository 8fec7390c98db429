// The third step in reading a cluster file: a tree of values that know their
// lines, with no meaning given to any key yet. A plain value.

#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {

inline constexpr size_t kMaxDocumentBytes = size_t{1} << 20;

struct Node {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  // Of the key, if there is one.
  Location where;
  // Set in the children of a map, where no two are equal.
  std::string key;
  // Of a scalar, without spaces round it.
  std::string text;
  std::vector<Node> children;

  // The child with this key, or null. A key whose value is null is absent.
  const Node* Find(absl::string_view wanted) const;

  // OK for null, and for a map whose keys are all `valid`.
  absl::Status CheckKeys(absl::string_view noun,
                         absl::Span<const absl::string_view> valid) const;

  // The text, but "4" for the "4.0" of a writer that has only floats.
  absl::string_view WholeNumber() const;

  // "a list" or the like, for messages.
  std::string Describe() const;
};

// The one document in `bytes`, with aliases expanded. `origin` must outlive it.
absl::StatusOr<Node> ParseDocument(absl::string_view bytes,
                                   absl::string_view origin);

}  // namespace muster::cluster
