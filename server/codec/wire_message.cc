#include "server/codec/wire_message.h"

#include <google/protobuf/message_lite.h>

#include <utility>

namespace muster::server {
namespace {

using collectives::Bytes;

// Protobuf's wire types, which are the low three bits of a tag.
constexpr uint64_t kVarint = 0;
constexpr uint64_t kFixed64 = 1;
constexpr uint64_t kDelimited = 2;
constexpr uint64_t kFixed32 = 5;
constexpr uint64_t kDataTag = 15 << 3 | kDelimited;

void AppendVarint(uint64_t value, std::string& text) {
  for (; value >= 0x80; value >>= 7) text += static_cast<char>(value | 0x80);
  text += static_cast<char>(value);
}

// Walks over a message's top-level fields. Nothing reads past its end.
class FieldReader {
 public:
  explicit FieldReader(const Bytes& wire) : wire_(wire), reader_(wire) {}

  bool done() const { return offset_ == wire_.size(); }

  std::optional<uint64_t> Varint() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64 && !done(); shift += 7) {
      const auto byte = static_cast<uint64_t>(reader_.Take(1).front());
      ++offset_;
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    return std::nullopt;
  }

  std::optional<Bytes> Take(uint64_t size) {
    if (std::cmp_greater(size, wire_.size() - offset_)) return std::nullopt;
    Bytes bytes({}, wire_.owner());
    const auto wanted = static_cast<int64_t>(size);
    while (bytes.size() < wanted) {
      bytes.Append(reader_.Take(wanted - bytes.size()));
    }
    offset_ += wanted;
    return bytes;
  }

 private:
  const Bytes& wire_;
  collectives::ByteReader reader_;
  int64_t offset_ = 0;
};

}  // namespace

WireMessage Serialize(const google::protobuf::MessageLite& message,
                      Bytes data) {
  WireMessage wire_message{message.SerializeAsString(), std::move(data)};
  if (wire_message.data.size() > 0) {
    AppendVarint(kDataTag, wire_message.head);
    AppendVarint(wire_message.data.size(), wire_message.head);
  }
  return wire_message;
}

std::optional<Bytes> Parse(const Bytes& wire, int64_t most_head_bytes,
                           google::protobuf::MessageLite& message) {
  std::string head;
  Bytes data;
  for (FieldReader reader(wire); !reader.done();) {
    const std::optional<uint64_t> tag = reader.Varint();
    if (!tag) return std::nullopt;
    const uint64_t type = *tag & 7;
    const bool has_varint = type == kVarint || type == kDelimited;
    if (!has_varint && type != kFixed64 && type != kFixed32)
      return std::nullopt;
    const std::optional<uint64_t> varint = has_varint ? reader.Varint() : 0;
    if (!varint) return std::nullopt;
    std::optional<Bytes> body = reader.Take(type == kDelimited ? *varint
                                            : type == kFixed64 ? 8
                                            : type == kFixed32 ? 4
                                                               : 0);
    if (!body) return std::nullopt;
    if (*tag == kDataTag) {
      data = *std::move(body);
      continue;
    }
    AppendVarint(*tag, head);
    if (has_varint) AppendVarint(*varint, head);
    const auto start = static_cast<int64_t>(head.size());
    if (start + body->size() > most_head_bytes) return std::nullopt;
    head.resize(start + body->size());
    body->CopyTo(reinterpret_cast<std::byte*>(head.data()) + start);
  }
  if (!message.ParseFromString(head)) return std::nullopt;
  return data;
}

}  // namespace muster::server
