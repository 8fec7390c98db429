#include "cluster/file/text_encoding.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/text.h"

namespace muster::cluster {
namespace {

using collectives::ToUtf8;

// Cluster files of version 1 may be in any of these encodings. Without a
// byte-order mark, UTF-16 shows in the zero half of the first character.
std::optional<std::string> FileToUtf8(absl::string_view bytes) {
  if (absl::StartsWith(bytes, "\xFF\xFE") || bytes.find('\0', 1) == 1)
    return ToUtf8(bytes, "UTF-16LE");
  if (absl::StartsWith(bytes, "\xFE\xFF") || bytes.find('\0') == 0)
    return ToUtf8(bytes, "UTF-16BE");
  if (absl::StartsWith(bytes, "\xEF\xBB\xBF")) bytes.remove_prefix(3);
  const std::optional<std::string> text = ToUtf8(bytes, "UTF-8");
  return text ? text : ToUtf8(bytes, "ISO-8859-1");
}

}  // namespace

absl::StatusOr<std::string> DecodeText(absl::string_view bytes,
                                       absl::string_view origin) {
  constexpr absl::string_view kAdvice = "; save the file as UTF-8 text";
  const std::optional<std::string> decoded = FileToUtf8(bytes);
  if (!decoded)
    return Location{origin}.Error("is binary or broken UTF-16", kAdvice);
  std::string text = collectives::WithPlainSpaces(
      absl::StrReplaceAll(*decoded, {{"\r\n", "\n"}, {"\r", "\n"}}));
  const auto control = std::find_if(text.begin(), text.end(), [](char c) {
    return absl::ascii_iscntrl(c) && c != '\t' && c != '\n';
  });
  if (control == text.end()) return text;
  const auto line =
      static_cast<int>(1 + std::count(text.begin(), control, '\n'));
  return Location{origin, line}.Error("holds the control character ",
                                      Quoted({&*control, 1}), kAdvice);
}

}  // namespace muster::cluster
