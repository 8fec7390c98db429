#include "collectives/agreement/mismatch.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::collectives {
namespace {

using D = const Descriptor&;

// A field of the call as a whole, on which replicas must agree.
struct Field {
  absl::string_view title;
  absl::string_view plural;
  bool (*equal)(D, D);
  std::string (*show)(D);  // Null for the structure.
};

bool SameAxis(D a, D b) {
  if (!a.traits().has_axis() || !b.traits().has_axis() || a.axis == b.axis) {
    return true;
  }
  // Only the root of a scatter knows what a negative axis stands for.
  if (a.traits().from_root || b.traits().from_root) return false;
  return std::equal(a.inputs.begin(), a.inputs.end(), b.inputs.begin(),
                    b.inputs.end(),
                    [&](const TensorSpec& x, const TensorSpec& y) {
                      return AxisOf(a, x) == AxisOf(b, y);
                    });
}

// `from` is the first byte that matters, in one that is too long to show whole.
std::string ShowStructure(D d, size_t from) {
  constexpr size_t kContextBytes = 80;
  if (d.structure.empty()) return "plain tensors";
  if (from <= kMaxNameBytes - kContextBytes)
    return Printable(d.structure, kMaxNameBytes);
  return absl::StrCat(
      "...", Printable(absl::ClippedSubstr(d.structure, from - kContextBytes),
                       kMaxNameBytes));
}

// In the order in which a difference makes the headline.
constexpr std::array<Field, 15> kFields = {{
    {"Collective", "collectives",
     [](D a, D b) {
       return a.collective == b.collective ||
              (a.traits().point_to_point && b.traits().point_to_point);
     },
     [](D d) { return std::string(d.traits().name); }},
    {"Name", "names", [](D a, D b) { return a.name == b.name; },
     [](D d) {
       return d.name.empty()
                  ? "no name"
                  : absl::StrCat("name \"", Printable(d.name, kMaxNameBytes),
                                 "\"");
     }},
    {"Structure", "structures",
     [](D a, D b) { return a.structure == b.structure; }, nullptr},
    {"List", "numbers of tensors",
     [](D a, D b) { return a.inputs.size() == b.inputs.size(); },
     [](D d) {
       return absl::StrCat(d.inputs.size(),
                           d.inputs.size() == 1 ? " tensor" : " tensors");
     }},
    {"Reduction", "reductions",
     [](D a, D b) {
       return !a.traits().reduces || !b.traits().reduces || a.op == b.op;
     },
     [](D d) { return absl::StrCat("op ", NameOf(d.op)); }},
    {"Root", "roots",
     [](D a, D b) {
       return !a.traits().has_root() || !b.traits().has_root() ||
              a.traits().point_to_point || a.root == b.root;
     },
     [](D d) { return absl::StrCat("root ", d.root); }},
    {"Shape", "dense shapes",
     [](D a, D b) { return a.dense_rows == b.dense_rows; },
     [](D d) {
       return absl::StrCat("dense rows [", absl::StrJoin(d.dense_rows, ","),
                           "]");
     }},
    {"Split", "splits",
     [](D a, D b) {
       return a.collective != Collective::kReduceScatter ||
              b.collective != a.collective || a.splits == b.splits;
     },
     [](D d) {
       return d.splits.empty()
                  ? "even splits"
                  : absl::StrCat("splits [", absl::StrJoin(d.splits, ","), "]");
     }},
    {"Compression", "compressions",
     [](D a, D b) { return a.compression == b.compression; },
     [](D d) {
       return absl::StrCat(d.compression ? NameOf(*d.compression) : "no",
                           " compression");
     }},
    {"Axis", "axes", SameAxis,
     [](D d) { return absl::StrCat("axis ", d.axis); }},
    {"Hint", "hints", [](D a, D b) { return a.hint == b.hint; },
     [](D d) { return absl::StrCat("hint ", NameOf(d.hint)); }},
    {"Option", "options",
     [](D a, D b) { return a.padded == b.padded && a.strict == b.strict; },
     [](D d) {
       return absl::StrCat(d.padded ? "padded" : "not padded", " and ",
                           d.strict ? "strict" : "not strict");
     }},
    {"Option", "options", [](D a, D b) { return a.stack == b.stack; },
     [](D d) { return std::string(d.stack ? "stacked" : "not stacked"); }},
    {"Option", "options", [](D a, D b) { return a.exclusive == b.exclusive; },
     [](D d) { return std::string(d.exclusive ? "exclusive" : "inclusive"); }},
    {"Path", "paths", [](D a, D b) { return a.check_only == b.check_only; },
     [](D d) {
       return std::string(d.check_only ? "through the delegate"
                                       : "through muster");
     }},
}};

// Two collectives differ in much else, of which only their names help.
constexpr size_t kFieldsAcrossCollectives = 2;

constexpr int kNone = -1;

// The first dimension that must be equal and is not, for tensors with equally
// many.
int UnequalDimension(D a, D b, size_t tensor) {
  const TensorSpec& x = a.inputs[tensor];
  const TensorSpec& y = b.inputs[tensor];
  const int free = tensor >= a.num_dense()                     ? 0
                   : a.traits().joins && !a.strict && !a.stack ? AxisOf(a, x)
                                                               : kNone;
  for (int i = 0; i < static_cast<int>(x.shape.size()); ++i) {
    if (i != free && x.shape[i] != y.shape[i]) return i;
  }
  return kNone;
}

// The first tensor that differs in dtype or shape.
int UnequalTensor(D a, D b) {
  // Those who take what comes need not know what that is.
  if (a.collective == Collective::kScatter || a.traits().point_to_point)
    return kNone;
  for (size_t i = 0; i < std::min(a.inputs.size(), b.inputs.size()); ++i) {
    if (a.inputs[i].dtype != b.inputs[i].dtype ||
        a.inputs[i].shape.size() != b.inputs[i].shape.size() ||
        UnequalDimension(a, b, i) != kNone) {
      return static_cast<int>(i);
    }
  }
  return kNone;
}

// How the other descriptors differ from the one that most replicas hold.
class Differences {
 public:
  explicit Differences(D majority) : majority_(majority) {}

  void Add(D other) {
    const size_t compared = kFields.front().equal(majority_, other)
                                ? kFields.size()
                                : kFieldsAcrossCollectives;
    for (const Field& field : absl::MakeSpan(kFields).first(compared)) {
      if (field.equal(majority_, other)) continue;
      Note(field.title, absl::StrCat("the ", field.plural));
      if (std::count(fields_.begin(), fields_.end(), &field) == 0) {
        fields_.push_back(&field);
      }
    }
    if (majority_.structure != other.structure) {
      const auto differs =
          std::mismatch(other.structure.begin(), other.structure.end(),
                        majority_.structure.begin(), majority_.structure.end());
      structure_from_ = std::min<size_t>(
          structure_from_, differs.first - other.structure.begin());
    }
    // Shapes mean different things to different collectives, or on other axes.
    if (majority_.collective != other.collective ||
        !SameAxis(majority_, other)) {
      return;
    }
    const int tensor = UnequalTensor(majority_, other);
    if (tensor == kNone) return;
    if (std::count(tensors_.begin(), tensors_.end(), tensor) == 0) {
      tensors_.push_back(tensor);
    }
    const TensorSpec& x = majority_.inputs[tensor];
    const TensorSpec& y = other.inputs[tensor];
    const std::string of =
        IsAlone(majority_)
            ? ""
            : absl::StrCat(" of ", NameOfInput(majority_, tensor, "tensor"));
    if (x.dtype != y.dtype) Note("Dtype", absl::StrCat("the dtypes", of));
    if (x.shape.size() != y.shape.size()) {
      Note("Shape", absl::StrCat("the numbers of dimensions", of));
    } else if (const int dimension = UnequalDimension(majority_, other, tensor);
               dimension != kNone) {
      Note("Shape", absl::StrCat("dimension ", dimension, of));
    }
  }

  absl::string_view title() const { return title_; }
  std::string subjects() const { return absl::StrJoin(subjects_, " and "); }

  // The values that `descriptor` holds wherever there is a difference.
  std::string Show(D descriptor) const {
    std::vector<std::string> parts;
    parts.reserve(fields_.size() + tensors_.size());
    for (const Field* field : fields_) {
      parts.push_back(field->show != nullptr
                          ? field->show(descriptor)
                          : ShowStructure(descriptor, structure_from_));
    }
    for (const int tensor : tensors_) {
      if (std::cmp_greater_equal(tensor, descriptor.inputs.size())) continue;
      const std::string spec = ToString(descriptor.inputs[tensor]);
      parts.push_back(
          IsAlone(descriptor)
              ? spec
              : absl::StrCat(NameOfInput(descriptor, tensor, "tensor"), " is ",
                             spec));
    }
    return absl::StrJoin(parts, ", ");
  }

 private:
  // Whether its only tensor needs no name.
  static bool IsAlone(D descriptor) {
    return descriptor.inputs.size() == 1 && descriptor.paths.empty();
  }

  void Note(absl::string_view title, std::string subject) {
    if (title_.empty()) title_ = title;
    if (std::count(subjects_.begin(), subjects_.end(), subject) == 0) {
      subjects_.push_back(std::move(subject));
    }
  }

  const Descriptor& majority_;
  absl::string_view title_;
  std::vector<std::string> subjects_;
  std::vector<const Field*> fields_;
  std::vector<int> tensors_;
  size_t structure_from_ = std::string::npos;
};

}  // namespace

int FindMajority(const Table& table, absl::FunctionRef<bool(D, D)> are_alike) {
  std::vector<int> votes(table.size());
  for (const auto& descriptor : table) {
    if (descriptor == nullptr) continue;
    size_t first = 0;
    while (table[first] == nullptr || !are_alike(*table[first], *descriptor))
      ++first;
    ++votes[first];
  }
  return static_cast<int>(std::max_element(votes.begin(), votes.end()) -
                          votes.begin());
}

bool Matches(const Descriptor& a, const Descriptor& b) {
  if (&a == &b) return true;
  return std::all_of(kFields.begin(), kFields.end(),
                     [&](const Field& field) { return field.equal(a, b); }) &&
         UnequalTensor(a, b) == kNone;
}

absl::Status ExplainMismatch(const GroupView& view, const Instance& instance,
                             const Table& table) {
  const Descriptor& majority = *table[FindMajority(table, Matches)];
  Differences differences(majority);
  for (const auto& descriptor : table) {
    if (descriptor != nullptr) differences.Add(*descriptor);
  }
  std::vector<Finding> findings;
  for (int rank = 0; rank < view.size(); ++rank) {
    if (table[rank] == nullptr) continue;
    findings.push_back({.rank = rank,
                        .at_fault = !Matches(majority, *table[rank]),
                        .text = differences.Show(*table[rank])});
  }
  return ErrorWithSites(absl::StatusCode::kInvalidArgument,
                        absl::StrCat(differences.title(), " mismatch in ",
                                     Title(view, majority, instance), ": ",
                                     differences.subjects(), " must be equal."),
                        view, table, std::move(findings));
}

absl::Status ErrorWithSites(absl::StatusCode code, absl::string_view headline,
                            const GroupView& view, const Table& table,
                            std::vector<Finding> findings) {
  const Site& first = table[findings.front().rank]->site;
  const auto is_there = [&](const Finding& finding) {
    return table[finding.rank]->site == first;
  };
  if (first.known() && findings.size() > 1 &&
      std::all_of(findings.begin(), findings.end(), is_there)) {
    return Extended(ErrorWithFindings(code, headline, view, findings),
                    "\n  All are" + first.At());
  }
  for (Finding& finding : findings) {
    const Site& site = table[finding.rank]->site;
    if (site.known()) absl::StrAppend(&finding.text, ",", site.At());
  }
  return ErrorWithFindings(code, headline, view, findings);
}

std::string ListFindings(const GroupView& view,
                         const std::vector<Finding>& findings,
                         absl::string_view prefix) {
  struct Line {
    const Finding* finding;
    std::vector<int> ranks;
  };
  std::vector<Line> lines;
  for (const Finding& finding : findings) {
    auto line = std::find_if(lines.begin(), lines.end(), [&](const Line& seen) {
      return seen.finding->at_fault == finding.at_fault &&
             seen.finding->text == finding.text;
    });
    if (line == lines.end()) line = lines.insert(line, {&finding, {}});
    line->ranks.push_back(finding.rank);
  }

  // Each side has its own allowance, so that the many ragged shapes of a large
  // group cannot crowd out the one at fault.
  constexpr int kMostLines = 8;
  std::array<int, 2> shown = {};
  size_t left_out = 0;
  std::string message;
  for (const Line& line : lines) {
    if (++shown[line.finding->at_fault ? 1 : 0] > kMostLines) {
      left_out += line.ranks.size();
      continue;
    }
    absl::StrAppend(&message, "\n  ", prefix,
                    line.finding->at_fault ? view.Describe(line.ranks)
                                           : FormatRanks(line.ranks),
                    ": ", line.finding->text);
  }
  if (left_out > 0) absl::StrAppend(&message, "\n  and ", left_out, " more");
  return message;
}

absl::Status ErrorWithFindings(absl::StatusCode code,
                               absl::string_view headline,
                               const GroupView& view,
                               const std::vector<Finding>& findings) {
  std::vector<int> at_fault;
  for (const Finding& finding : findings) {
    if (finding.at_fault) at_fault.push_back(finding.rank);
  }
  return Fault(code, absl::StrCat(headline, ListFindings(view, findings)),
               at_fault);
}

std::string Title(const GroupView& view, const Descriptor& descriptor,
                  const Instance& instance) {
  return absl::StrCat(Title(descriptor, instance), " of group \"", view.name,
                      "\"");
}

}  // namespace muster::collectives
