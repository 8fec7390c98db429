#include "client/session/extra_checks.h"

#include <array>
#include <optional>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/ops/contents.h"
#include "cluster/spec/diagnostic.h"
#include "cluster/spec/environment.h"
#include "collectives/agreement/descriptor.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"

namespace muster::client {
namespace {

absl::Status CheckFinite(const TensorView& tensor,
                         absl::FunctionRef<std::string()> name) {
  MUSTER_ASSIGN_OR_RETURN(const std::optional<std::string> found,
                          FindNonFinite(tensor));
  if (!found) return absl::OkStatus();
  return collectives::Invalid(
      name(), ", ", collectives::ToString(tensor.dtype(), tensor.shape()),
      ", is not finite: it has ", *found);
}

absl::Status CheckInputsAreFinite(const CallSpec& spec) {
  const int count = static_cast<int>(spec.inputs.size());
  for (int i = 0; i < count; ++i) {
    MUSTER_RETURN_IF_ERROR(CheckFinite(spec.inputs[i], [&]() -> std::string {
      if (i < spec.descriptor.paths_size()) return spec.descriptor.paths(i);
      return count == 1 ? "the input" : absl::StrCat("tensor ", i);
    }));
  }
  for (size_t i = 0; i < spec.sparse().size(); ++i) {
    MUSTER_RETURN_IF_ERROR(CheckFinite(spec.sparse()[i].values, [i] {
      return absl::StrCat("the values of sparse tensor ", i);
    }));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ExtraChecks> ExtraChecks::OfEnvironment() {
  constexpr std::array<absl::string_view, 2> kWords = {"finite", "sites"};
  const std::string list =
      absl::AsciiStrToLower(cluster::GetVariable("MUSTER_CHECK"));
  ExtraChecks checks;
  for (const absl::string_view word :
       absl::StrSplit(list, absl::ByAnyChar(", "), absl::SkipEmpty())) {
    if (word != kWords[0] && word != kWords[1]) {
      return collectives::Invalid("MUSTER_CHECK: ",
                                  cluster::UnknownWord("check", word, kWords));
    }
    (word == kWords[0] ? checks.finite : checks.sites) = true;
  }
  return checks;
}

absl::Status ExtraChecks::Apply(CallSpec& spec) const {
  if (sites) spec.descriptor.set_same_site(true);
  const auto collective =
      static_cast<collectives::Collective>(spec.descriptor.collective());
  return finite && TraitsOf(collective).reduces ? CheckInputsAreFinite(spec)
                                                : absl::OkStatus();
}

absl::Status ReplaceInputsByDigests(CallSpec& spec) {
  for (const TensorView& input : std::exchange(spec.inputs, {})) {
    MUSTER_ASSIGN_OR_RETURN(const uint64_t digest, DigestOf(input));
    AddSpec(input.dtype(), input.shape(), *spec.descriptor.mutable_inputs());
    spec.descriptor.add_digests(digest);
  }
  return absl::OkStatus();
}

}  // namespace muster::client
