// Feeds bytes from two peers, through the frame codec, to a worker with calls
// in flight. Whatever they say, it must keep within its replicas' tensors, send
// only frames that can be read, and end every call by its timeout.
//
// An input's first byte picks the calls. Then come messages, each after a mark
// and a byte that says who sends it and how. Mutation seldom finds a frame that
// fits the calls, so the seeds are what sound peers send. They are written into
// the first folder on the command line.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "server/codec/frame_codec.h"
#include "server/worker/node.h"
#include "tests/sim/memory_buffers.h"
#include "tests/sim/script.h"

namespace muster::server {
namespace {

using collectives::Bytes;

constexpr int kWorkers = 3;
// It has two devices, and its peers have one. The first worker launches keyed
// calls, so that is not the one.
constexpr int kSubject = 1;
constexpr int kSize = 4;
constexpr uint64_t kIncarnation = 1;
constexpr absl::Duration kTimeout = absl::Milliseconds(200);

constexpr absl::string_view kMark = "\xfe\xed";
// The bits of the byte after the mark.
constexpr int kFromLast = 1;
constexpr int kTickFirst = 2;
constexpr int kViewFirst = 4;
constexpr int kPieceShift = 3;

void Require(bool condition) {
  if (!condition) std::abort();
}

std::string Flatten(const WireMessage& wire_message) {
  std::string text = wire_message.head;
  text.resize(wire_message.size());
  wire_message.data.CopyTo(reinterpret_cast<std::byte*>(text.data()) +
                           wire_message.head.size());
  return text;
}

// In pieces, as gRPC hands it over. Each is an allocation of its own, so that
// AddressSanitizer sees a read past any one.
Bytes Scatter(absl::string_view text, size_t piece_bytes) {
  const auto pieces = std::make_shared<std::deque<collectives::Buffer>>();
  Bytes bytes({}, pieces);
  while (!text.empty()) {
    const size_t size = std::min(piece_bytes, text.size());
    std::byte* piece =
        pieces->emplace_back(collectives::Buffer::Allocate(size)).data;
    text.copy(reinterpret_cast<char*>(piece), size);
    bytes.Append({piece, size});
    text.remove_prefix(size);
  }
  return bytes;
}

struct Message {
  int from = 0;
  int to = 0;
  std::string wire;
};

// A worker whose replicas make the same calls in each epoch.
class Host final : private Network, private Listener {
 public:
  Host(int self, uint8_t script, std::deque<Message>& sent)
      : self_(self),
        script_(sim::RandomScript(script, kSize, /*most_length=*/24)),
        sent_(sent),
        node_({Spec(), self, kIncarnation, DevicesOf(self)}, *this) {
    for (int device = 0; device < DevicesOf(self); ++device) {
      Require(node_.Attach({}, *this, now_).device.ok());
    }
    for (int peer = 0; peer < kWorkers; ++peer) {
      if (peer != self) node_.OnLinksUp(peer, kIncarnation);
    }
    BeginEpoch();
  }

  void BeginEpoch() {
    auto view = std::make_shared<cluster::View>();
    view->group_key = view->epoch = ++epoch_;
    view->tuning = {.segment_bytes = 32, .inline_bytes = 96};
    for (int worker = 0; worker < kWorkers; ++worker) {
      for (int device = 0; device < DevicesOf(worker); ++device) {
        if (worker != self_) {
          view->members.push_back({worker, kIncarnation, device});
          continue;
        }
        if (epoch_ > 1) node_.JobOf(device).Reform(device, {}, now_);
        view->members.push_back(node_.devices()[device]->state.member);
      }
    }
    node_.OnAnnouncement(view, now_);
    for (int device = 0; device < DevicesOf(self_); ++device) {
      for (const sim::Operation& operation : script_.operations) {
        Submit(device, operation, view->RankAt(self_, device));
      }
      Submit(device, script_.commit, view->RankAt(self_, device));
    }
  }

  void Receive(int from, const Bytes& wire) {
    std::optional<collectives::Frame> frame = DecodeFrame(wire);
    if (!frame) return;
    const std::string again = Flatten(EncodeFrame(*frame));
    const auto same = DecodeFrame(Bytes::Adopt(again));
    Require(same && Flatten(EncodeFrame(*same)) == again);
    node_.OnFrame(from, kIncarnation, *std::move(frame), now_);
    Advance();
  }

  void Tick() {
    now_ += kTimeout;
    node_.Tick(now_);
    Advance();
  }

  int in_flight() const { return in_flight_; }

 private:
  static int DevicesOf(int worker) { return worker == kSubject ? 2 : 1; }
  static cluster::ClusterSpec Spec() {
    cluster::ClusterSpec spec;
    for (int worker = 0; worker < kWorkers; ++worker) {
      spec.workers.push_back({{"worker", worker}, {"host", 1}});
    }
    return spec;
  }

  void Submit(int device, const sim::Operation& operation, int rank) {
    if (!operation.Concerns(rank)) return;
    collectives::Submission submission = sim::MemoryBuffers::Submit(
        operation, rank, [this](const auto& /*output*/) { --in_flight_; });
    submission.timeout = kTimeout;
    ++in_flight_;
    node_.JobOf(device).Submit(device, std::move(submission), now_);
  }

  void Advance() {
    while (node_.Advance(now_)) {
    }
  }

  void Send(collectives::WorkerId id, collectives::Frame frame) override {
    const int worker = ToInt(id);
    Require(worker >= 0 && worker < kWorkers && worker != self_);
    sent_.push_back({self_, worker, Flatten(EncodeFrame(frame))});
    Require(DecodeFrame(Bytes::Adopt(sent_.back().wire)).has_value());
  }
  void Log(absl::string_view /*message*/) override {}
  void ResetLinks(int /*worker*/) override {}
  void SendReport(const cluster::Report& /*report*/) override {}
  void DialData(int /*worker*/) override {}
  void DropWaiting(int /*worker*/, uint64_t /*job*/) override {}
  void ResetResolverLink() override {}
  void OnJoined(const absl::StatusOr<JoinResult>& result) override {
    Require(result.ok());
  }
  void OnWaiting(absl::string_view /*message*/) override {}

  const int self_;
  const sim::Script script_;
  std::deque<Message>& sent_;
  absl::Time now_ = absl::UnixEpoch();
  int64_t epoch_ = 0;
  int in_flight_ = 0;
  Node node_;
};

void Fuzz(absl::string_view input) {
  std::deque<Message> sent;
  Host host(kSubject, input.front(), sent);
  for (absl::string_view text :
       absl::StrSplit(input.substr(1), kMark, absl::SkipEmpty())) {
    const auto how = static_cast<uint8_t>(text.front());
    text.remove_prefix(1);
    if ((how & kTickFirst) != 0) host.Tick();
    if ((how & kViewFirst) != 0) host.BeginEpoch();
    const size_t piece_bytes = how >> kPieceShift;
    host.Receive((how & kFromLast) != 0 ? kWorkers - 1 : 0,
                 Scatter(text, piece_bytes > 0 ? piece_bytes : text.size()));
  }
  for (absl::Duration waited; waited < kTimeout + absl::Seconds(1);
       waited += kTimeout) {
    host.Tick();
  }
  Require(host.in_flight() == 0);
}

void Append(int from, absl::string_view wire, std::string& input) {
  absl::StrAppend(&input, kMark, std::string(1, from == 0 ? 0 : kFromLast),
                  wire);
}

// All that the subject hears in a sound run, and then a frame that none has.
std::string SeedOf(uint8_t script) {
  std::string input(1, static_cast<char>(script));
  std::deque<Message> sent;
  std::deque<Host> hosts;
  for (int self = 0; self < kWorkers; ++self) {
    hosts.emplace_back(self, script, sent);
  }
  for (; !sent.empty(); sent.pop_front()) {
    const Message& message = sent.front();
    if (message.to == kSubject) Append(message.from, message.wire, input);
    hosts[message.to].Receive(message.from, Bytes::Adopt(message.wire));
  }
  for (const Host& host : hosts) Require(host.in_flight() == 0);

  namespace c = collectives;
  const absl::Status error = absl::UnavailableError("gone");
  const c::Frame::Body others[] = {
      c::Departure{0, "died", false, error},
      c::Goodbye{},
      c::Break{error},
      c::Heard{},
      c::StallQuery{1, {.key = 1}},
      c::StallReport{
          1,
          {{.absent = true,
            .waits = {{.text = "in recv", .ranks = {1, 3}, .awaited = true}},
            .recent = {"barrier #1"},
            .place = {"holds the GIL"}}}}};
  Append(0, Flatten(EncodeFrame({1, 1, others[script % std::size(others)]})),
         input);
  return input;
}

void WriteSeeds(const std::filesystem::path& folder) {
  for (uint8_t script = 0; script < 40; ++script) {
    std::ofstream(folder / absl::StrCat("seed-", script), std::ios::binary)
        << SeedOf(script);
  }
}

}  // namespace
}  // namespace muster::server

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  for (int i = 1; i < *argc; ++i) {
    if (!std::filesystem::is_directory((*argv)[i])) continue;
    muster::server::WriteSeeds((*argv)[i]);
    break;
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  muster::server::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
