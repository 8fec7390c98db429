#include "cluster/text_encoding.h"

#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/strip.h"
#include "cluster/diagnostic.h"

namespace muster::cluster {
namespace {

bool IsSurrogate(char32_t c) { return c >= 0xD800 && c <= 0xDFFF; }

bool IsWideSpace(char32_t c) {
  return c == 0xA0 || (c >= 0x2000 && c <= 0x200A) || c == 0x202F ||
         c == 0x3000;
}

bool IsInvisible(char32_t c) {
  return c == 0xFEFF || c == 0x200B || c == 0x200E || c == 0x200F ||
         c == 0x2060;
}

std::optional<std::u32string> FromUtf8(absl::string_view bytes) {
  // The least code point that needs each length.
  constexpr char32_t kLeast[] = {0, 0, 0x80, 0x800, 0x10000};
  std::u32string text;
  for (size_t i = 0; i < bytes.size();) {
    const auto lead = static_cast<uint8_t>(bytes[i++]);
    const int length = std::countl_one(lead);
    if (length == 1 || length > 4) return std::nullopt;
    char32_t c = lead & (0x7F >> length);
    for (int k = 1; k < length; ++k, ++i) {
      if (i == bytes.size() || (bytes[i] & 0xC0) != 0x80) return std::nullopt;
      c = c << 6 | (bytes[i] & 0x3F);
    }
    if (c < kLeast[length] || c > 0x10FFFF || IsSurrogate(c))
      return std::nullopt;
    text += c;
  }
  return text;
}

std::optional<std::u32string> FromUtf16(absl::string_view bytes,
                                        std::endian order) {
  if (bytes.size() % 2 != 0) return std::nullopt;
  const size_t high = order == std::endian::big ? 0 : 1;
  const auto unit = [&](size_t i) -> char32_t {
    return static_cast<uint8_t>(bytes[i + high]) << 8 |
           static_cast<uint8_t>(bytes[i + 1 - high]);
  };
  std::u32string text;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    char32_t c = unit(i);
    if (IsSurrogate(c)) {
      i += 2;
      if (c >= 0xDC00 || i == bytes.size() || (unit(i) & 0xFC00) != 0xDC00)
        return std::nullopt;
      c = 0x10000 + ((c & 0x3FF) << 10 | (unit(i) & 0x3FF));
    }
    text += c;
  }
  return text;
}

std::u32string FromLatin1(absl::string_view bytes) {
  std::u32string text;
  for (const char byte : bytes) text += static_cast<uint8_t>(byte);
  return text;
}

// Without a byte-order mark, UTF-16 shows in the zero half of the first
// character, which is ASCII in any cluster file.
std::optional<std::u32string> ToCodePoints(absl::string_view bytes) {
  const bool has_unit = bytes.size() >= 2;
  if (absl::StartsWith(bytes, "\xFF\xFE") || (has_unit && bytes[1] == 0)) {
    return FromUtf16(bytes, std::endian::little);
  }
  if (absl::StartsWith(bytes, "\xFE\xFF") || (has_unit && bytes[0] == 0)) {
    return FromUtf16(bytes, std::endian::big);
  }
  bytes = absl::StripPrefix(bytes, "\xEF\xBB\xBF");
  if (auto text = FromUtf8(bytes)) return text;
  return FromLatin1(bytes);
}

void AppendUtf8(char32_t c, std::string& text) {
  constexpr char32_t kLead[] = {0, 0xC0, 0xE0, 0xF0};
  const int extra = (c >= 0x80) + (c >= 0x800) + (c >= 0x10000);
  text += static_cast<char>(kLead[extra] | c >> (6 * extra));
  for (int k = extra - 1; k >= 0; --k) {
    text += static_cast<char>(0x80 | (c >> (6 * k) & 0x3F));
  }
}

}  // namespace

absl::StatusOr<std::string> DecodeText(absl::string_view bytes,
                                       absl::string_view origin) {
  constexpr absl::string_view kAdvice = "; save the file as UTF-8 text";
  const std::optional<std::u32string> code_points = ToCodePoints(bytes);
  if (!code_points)
    return Location{origin}.Error("is binary or broken UTF-16", kAdvice);

  std::string text;
  Location where{origin, 1};
  bool after_return = false;
  for (const char32_t c : *code_points) {
    if (c == '\r' || c == '\n') {
      if (std::exchange(after_return, c == '\r') && c == '\n') continue;
      text += '\n';
      ++where.line;
      continue;
    }
    after_return = false;
    if ((c < ' ' && c != '\t') || c == 0x7F) {
      return where.Error("holds the control character ",
                         Quoted(std::string(1, static_cast<char>(c))), kAdvice);
    }
    if (!IsInvisible(c)) AppendUtf8(IsWideSpace(c) ? U' ' : c, text);
  }
  return text;
}

bool IsVisibleCharacter(absl::string_view bytes) {
  const std::optional<std::u32string> text = FromUtf8(bytes);
  if (!text || text->size() != 1) return false;
  const char32_t c = text->front();
  const bool is_layout = (c >= 0x2028 && c <= 0x202E) ||
                         (c >= 0x2066 && c <= 0x2069) || c == 0x61C;
  return c > 0xA0 && !is_layout && !IsWideSpace(c) && !IsInvisible(c);
}

}  // namespace muster::cluster
