#include "collectives/agreement/flexible_inputs.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::collectives {
namespace {

using Flexibility = FlexibleInput::Kind;

struct IntegerRange {
  bool Within(const IntegerRange& other) const {
    return other.least <= least && most <= other.most;
  }

  absl::int128 least = 0;
  absl::int128 most = 0;
};

// The integers that a dtype holds exactly, if numbers can take that dtype.
std::optional<IntegerRange> ExactRangeOf(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return {{0, 1}};
    case DType::kInt64:
      return {{INT64_MIN, INT64_MAX}};
    case DType::kUInt64:
      return {{0, UINT64_MAX}};
    case DType::kFloat32:
      return {{-(1 << 24), 1 << 24}};
    case DType::kFloat64:
    case DType::kComplex128:
      return {{-(int64_t{1} << 53), int64_t{1} << 53}};
    default:
      return std::nullopt;
  }
}

// Numbers may take a dtype of their own level or a higher one. float32 comes
// before float64, which would be rounded in it.
int LevelOf(DType dtype) {
  return dtype == DType::kBool         ? 0
         : dtype == DType::kFloat32    ? 2
         : dtype == DType::kFloat64    ? 3
         : dtype == DType::kComplex128 ? 4
                                       : 1;
}

// One replica's input at the position that is being adapted.
struct Contribution {
  bool Is(Flexibility kind) const {
    return flexible != nullptr && flexible->kind == kind;
  }
  // Whether it has a say in the dtype.
  bool counts() const {
    return flexible == nullptr ||
           (Is(Flexibility::kNumbers) && BytesOf(*spec) > 0);
  }
  IntegerRange integers() const {
    if (spec->dtype != DType::kUInt64) return {flexible->least, flexible->most};
    return {static_cast<uint64_t>(flexible->least),
            static_cast<uint64_t>(flexible->most)};
  }

  int rank = 0;
  TensorSpec* spec = nullptr;
  const FlexibleInput* flexible = nullptr;
};

// Bounds on the integers in the result, from those of the numbers.
IntegerRange RangeOfResult(absl::Span<const Contribution> numbers,
                           ReduceOp op) {
  if (op == ReduceOp::kProd) {
    // No dtype holds this much, so the product need grow no further.
    const absl::uint128 limit = absl::uint128(1) << 64;
    absl::uint128 product = 1;
    bool negative = false;
    for (const Contribution& each : numbers) {
      const auto [least, most] = each.integers();
      product =
          std::min(limit, product * absl::uint128(std::max(-least, most)));
      negative |= least < 0;
    }
    return {negative ? -absl::int128(product) : 0, absl::int128(product)};
  }
  IntegerRange range;
  for (const Contribution& each : numbers) {
    const auto [least, most] = each.integers();
    range = op == ReduceOp::kSum
                ? IntegerRange{range.least + least, range.most + most}
                : IntegerRange{std::min(range.least, least),
                               std::max(range.most, most)};
  }
  return range;
}

// The same for all results of a scan.
IntegerRange RangeOfPrefixes(absl::Span<const Contribution> numbers,
                             ReduceOp op) {
  IntegerRange all;
  for (size_t count = 1; count <= numbers.size(); ++count) {
    const auto [least, most] = RangeOfResult(numbers.first(count), op);
    all = {std::min(all.least, least), std::max(all.most, most)};
  }
  return all;
}

// Gives the flexible ones among `column` the dtype that all can share. Returns
// why the integers would not stay exact in it, or nothing.
std::string AdaptDType(const std::vector<Contribution>& column,
                       const Descriptor& call) {
  std::vector<Contribution> numbers;
  const TensorSpec* fixed = nullptr;
  const TensorSpec* widest = nullptr;
  for (const Contribution& each : column) {
    if (each.flexible == nullptr) {
      fixed = each.spec;
    } else if (each.counts()) {
      numbers.push_back(each);
      if (widest == nullptr ||
          LevelOf(each.spec->dtype) > LevelOf(widest->dtype))
        widest = each.spec;
    }
  }
  const TensorSpec lead = *(fixed ? fixed : widest ? widest : column[0].spec);
  DType dtype = lead.dtype;
  if (widest != nullptr) {
    if (!ExactRangeOf(dtype) || LevelOf(dtype) < LevelOf(widest->dtype))
      return "";
    // A call that only moves its inputs has their own range, as a maximum has.
    const ReduceOp op = call.traits().reduces ? call.op : ReduceOp::kMax;
    const IntegerRange range = call.traits().scans
                                   ? RangeOfPrefixes(numbers, op)
                                   : RangeOfResult(numbers, op);
    const bool integral = LevelOf(dtype) == 1;
    if (integral && fixed == nullptr) {
      dtype = range.most > INT64_MAX ? DType::kUInt64 : DType::kInt64;
    }
    // These have a float for their result, which anyone expects to be rounded.
    const bool rounds =
        !integral && (op == ReduceOp::kMean ||
                      (op <= ReduceOp::kProd && lead.shape.empty()));
    if (!rounds && dtype != DType::kBool &&
        !range.Within(*ExactRangeOf(dtype))) {
      if (!integral) {
        return absl::StrCat("the integers may be rounded in ", NameOf(dtype),
                            ", as they meet floats; pass the two apart");
      }
      return absl::StrCat(
          op <= ReduceOp::kProd && op != ReduceOp::kMean
              ? absl::StrCat("the ", NameOf(op), " of the integers")
              : "the integers",
          " may not fit one type of 64 bits; pass floats, or arrays, which "
          "wrap");
    }
  }
  for (const Contribution& each : column) {
    if (each.flexible != nullptr) each.spec->dtype = dtype;
  }
  return "";
}

std::string PathOf(const Descriptor& descriptor, size_t input) {
  if (input < descriptor.paths.size()) return descriptor.paths[input];
  return descriptor.is_list || descriptor.inputs.size() > 1
             ? absl::StrCat("x[", input, "]")
             : "x";
}

// Gives the empty ones among `column` the shape of the first that is not.
void AdaptShape(const std::vector<Contribution>& column,
                const Descriptor& call) {
  const auto full = std::find_if(
      column.begin(), column.end(),
      [](const Contribution& each) { return !each.Is(Flexibility::kEmpty); });
  if (full == column.end()) return;
  Shape shape = full->spec->shape;
  if (call.traits().has_axis() && !call.stack) {
    const int axis = AxisOf(call, *full->spec);
    if (axis < 0 || axis >= std::ssize(shape)) return;
    shape[axis] = 0;
  }
  for (const Contribution& each : column) {
    if (each.Is(Flexibility::kEmpty)) each.spec->shape = shape;
  }
}

// Whether the inputs at each position belong together.
bool AreComparable(const Table& table) {
  const Descriptor& first = *table[0];
  return std::all_of(table.begin(), table.end(), [&](const auto& other) {
    return other->collective == first.collective && other->op == first.op &&
           other->structure == first.structure &&
           other->inputs.size() == first.inputs.size();
  });
}

// A list of one tensor has the structure of a tensor, but an empty list of
// numbers must not pass for it.
std::vector<Finding> FindStrayEmpties(const Table& table,
                                      const std::vector<Contribution>& column,
                                      int input) {
  const auto full = std::find_if(
      column.begin(), column.end(),
      [](const Contribution& each) { return !each.Is(Flexibility::kEmpty); });
  std::vector<Finding> findings;
  for (const Contribution& each : column) {
    if (full == column.end() || !each.Is(Flexibility::kEmpty)) continue;
    const std::string own = PathOf(*table[each.rank], input);
    const std::string other = PathOf(*table[full->rank], input);
    if (own == other) continue;
    findings.push_back(
        {each.rank, true,
         Printable(absl::StrCat(own, " is empty, but rank ", full->rank,
                                " has a tensor at ", other,
                                "; pass an array without rows there"),
                   kMaxReasonBytes)});
  }
  return findings;
}

// Adapts one position's inputs, or says why that would change their meaning.
std::vector<Finding> AdaptColumn(const Table& table,
                                 const std::vector<Contribution>& column,
                                 int input) {
  std::vector<Finding> findings = FindStrayEmpties(table, column, input);
  if (!findings.empty()) return findings;
  AdaptShape(column, *table[0]);
  const std::string why = AdaptDType(column, *table[0]);
  for (const Contribution& each : column) {
    if (why.empty() || each.flexible == nullptr ||
        (each.flexible->least == 0 && each.flexible->most == 0))
      continue;
    findings.push_back(
        {each.rank, true, AtInput(*table[each.rank], input, why)});
  }
  return findings;
}

// For a call in which every replica's input is read.
Adapted AdaptToEachOther(const Table& table) {
  Adapted adapted = {table};
  if (!AreComparable(table)) return adapted;
  std::vector<std::shared_ptr<Descriptor>> copies;
  std::vector<bool> flexible(table[0]->inputs.size());
  for (const auto& given : table) {
    copies.push_back(std::make_shared<Descriptor>(*given));
    // Nothing converts tensors on a GPU.
    if (given->on_gpu) copies.back()->flexible.clear();
    for (const FlexibleInput& each : copies.back()->flexible)
      flexible[each.input] = true;
  }
  std::vector<size_t> next(table.size());
  std::vector<Contribution> column(table.size());
  for (int input = 0; input < std::ssize(flexible); ++input) {
    if (!flexible[input]) continue;
    for (int rank = 0; rank < std::ssize(copies); ++rank) {
      Descriptor& copy = *copies[rank];
      column[rank] = {rank, &copy.inputs[input]};
      if (next[rank] < copy.flexible.size() &&
          copy.flexible[next[rank]].input == input)
        column[rank].flexible = &copy.flexible[next[rank]++];
    }
    adapted.objections = AdaptColumn(table, column, input);
    if (!adapted.objections.empty()) return adapted;
  }
  for (size_t rank = 0; rank < table.size(); ++rank) {
    // Outcome::inputs lists sparse tensors as they were described.
    if (MustConvert(*table[rank], *copies[rank]))
      copies[rank]->can_densify = false;
    copies[rank]->flexible.clear();
    adapted.table[rank] = copies[rank];
  }
  return adapted;
}

// Whether `path` is `outer`, or leads into it.
bool LiesIn(absl::string_view path, absl::string_view outer) {
  return absl::ConsumePrefix(&path, outer) &&
         (path.empty() || path[0] == '[' || path[0] == '.');
}

// The inputs of `own`, with those of `source` in place of its placeholders, if
// the two nests are alike apart from those.
std::optional<Specs> FillPlaceholders(const Descriptor& own,
                                      const Descriptor& source) {
  // Without a note, a replica knows only of a list of tensors or its own nest.
  const bool by_position = source.note.empty() &&
                           own.structure == source.structure &&
                           own.inputs.size() == source.inputs.size();
  if (!by_position && source.note.empty() && !source.structure.empty())
    return std::nullopt;
  Specs inputs;
  auto flexible = own.flexible.begin();
  auto constant = source.constant_paths.begin();
  const auto next_path = [&] {
    return inputs.size() < source.inputs.size() ? PathOf(source, inputs.size())
                                                : std::string();
  };
  for (size_t i = 0; i < own.inputs.size(); ++i) {
    const bool listed =
        flexible != own.flexible.end() && std::cmp_equal(flexible->input, i);
    const bool is_open =
        listed && flexible++->kind == Flexibility::kPlaceholder;
    if (by_position) {
      inputs.push_back((is_open ? source : own).inputs[i]);
      continue;
    }
    const std::string path = PathOf(own, i);
    if (path.empty()) return std::nullopt;
    if (!is_open) {
      if (next_path() != path) return std::nullopt;
      inputs.push_back(own.inputs[i]);
      continue;
    }
    bool found = false;
    for (; LiesIn(next_path(), path); found = true)
      inputs.push_back(source.inputs[inputs.size()]);
    for (; constant != source.constant_paths.end() && LiesIn(*constant, path);
         ++constant)
      found = true;
    if (!found) return std::nullopt;
  }
  if (inputs.size() != source.inputs.size() ||
      constant != source.constant_paths.end())
    return std::nullopt;
  return inputs;
}

// For a call in which only one replica's input is read.
Adapted AdaptToSource(const Table& table, const Descriptor& source) {
  Adapted adapted = {table};
  for (size_t rank = 0; rank < table.size(); ++rank) {
    if (table[rank] == nullptr || !HasPlaceholder(*table[rank])) continue;
    if (rank > 0 && table[rank] == table[rank - 1]) {
      adapted.table[rank] = adapted.table[rank - 1];
      continue;
    }
    const auto copy = std::make_shared<Descriptor>(*table[rank]);
    adapted.table[rank] = copy;
    if (auto inputs = FillPlaceholders(*table[rank], source)) {
      copy->inputs = *std::move(inputs);
      copy->structure = source.structure;
      copy->paths = source.paths;
      copy->flexible.clear();
    } else if (copy->structure == source.structure) {
      // Only the paths differ, and Matches does not compare those.
      absl::StrAppend(&copy->structure, copy->structure.empty() ? "" : " ",
                      "with ", PathOf(*copy, 0), " first");
    }
  }
  return adapted;
}

}  // namespace

Adapted AdaptInputs(const Table& table) {
  for (const auto& descriptor : table) {
    if (descriptor == nullptr) continue;
    if (descriptor->collective == Collective::kSend)
      return AdaptToSource(table, *descriptor);
    if (descriptor->traits().point_to_point) continue;
    return descriptor->traits().from_root
               ? AdaptToSource(table, *table[descriptor->root])
               : AdaptToEachOther(table);
  }
  return {table};
}

bool MustConvert(const Descriptor& given, const Descriptor& adapted) {
  return !given.shape_only &&
         !std::equal(given.inputs.begin(), given.inputs.end(),
                     adapted.inputs.begin(), adapted.inputs.end(),
                     [](const TensorSpec& from, const TensorSpec& to) {
                       return from == to || BytesOf(from) + BytesOf(to) == 0;
                     });
}

}  // namespace muster::collectives
