// What daemons send each other comes back whole, however a link cuts it up.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <optional>
#include <string>
#include <variant>

#include "collectives/agreement/first_cause.h"
#include "collectives/base/errors.h"
#include "server/codec/call_codec.h"
#include "server/codec/contacts.h"
#include "server/codec/frame_codec.h"
#include "server/codec/resolver_codec.h"

namespace muster::server {
namespace {

namespace c = collectives;
using std::string_literals::operator""s;

std::string TextOf(const c::Bytes& bytes) {
  std::string text(bytes.size(), '\0');
  bytes.CopyTo(reinterpret_cast<std::byte*>(text.data()));
  return text;
}

std::string TextOf(const WireMessage& message) {
  return message.head + TextOf(message.data);
}
c::Bytes Received(const WireMessage& message) {
  return c::Bytes::Adopt(TextOf(message));
}

template <typename Body>
Body RoundTrip(const Body& body) {
  const c::Frame frame =
      DecodeFrame(Received(EncodeFrame({0xfedcba9876543210, 3, body}))).value();
  EXPECT_EQ(frame.group_key, 0xfedcba9876543210);
  EXPECT_EQ(frame.epoch, 3);
  return std::get<Body>(frame.body);
}

c::Descriptor WithEveryField() {
  return {.collective = c::Collective::kReduceScatter,
          .inputs = {{DType::kBFloat16, {2, 0, int64_t{1} << 40}},
                     {DType::kBool, {}}},
          .outputs = {{DType::kInt8, {5}}},
          .axis = -2,
          .op = ReduceOp::kXor,
          .hint = Hint::kRing,
          .padded = true,
          .strict = true,
          .vote = true,
          .name = "größe",
          .refusal = absl::InvalidArgumentError("no"),
          .root = c::kAll,
          .tag = -9,
          .splits = {1, 0, 4},
          .compression = DType::kFloat16,
          .structure = "\xff\0{"s,
          .shape_only = true,
          .dense_rows = {77},
          .can_densify = true,
          .on_gpu = true,
          .paths = {"['a']", "[1]"},
          .flexible = {{1, c::FlexibleInput::Kind::kEmpty, -4, 6}},
          .note = "\0note"s,
          .constant_paths = {".x"},
          .is_list = true,
          .check_only = true,
          .launched_early = true,
          .receive_splits = {3, 0}};
}

TEST(CallCodecTest, ADescriptorKeepsEveryField) {
  for (const c::Descriptor& descriptor : {WithEveryField(), c::Descriptor()}) {
    v1::Descriptor message;
    Encode(descriptor, message);
    EXPECT_TRUE(Decode(message) == descriptor);
  }
}

TEST(CallCodecTest, UnknownNumbersDoNotBecomeKnownOnes) {
  v1::Descriptor message;
  message.set_collective(v1::ALL_REDUCE);
  message.add_inputs()->set_dtype(v1::FLOAT32);
  ASSERT_EQ(c::Validate(Decode(message)), absl::OkStatus());
  message.mutable_inputs(0)->set_dtype(
      static_cast<v1::DType>(v1::FLOAT32 + 256));
  EXPECT_FALSE(c::Validate(Decode(message)).ok());
  EXPECT_EQ(Decode(v1::Error()).code(), absl::StatusCode::kUnknown);
}

TEST(FrameCodecTest, ASegmentIsAnOrdinaryMessageThatBorrowsItsData) {
  const c::Bytes data = c::Bytes::Adopt("ab");
  const WireMessage message = EncodeFrame(
      {1, 2, c::Segment{1, 3, 2, c::Segment::Form::kInput, data, 9}});
  EXPECT_EQ(message.data.data(), data.data());
  EXPECT_EQ(TextOf(message),
            "\x11\x01\0\0\0\0\0\0\0\x18\x02"
            "\x32\x0a\x08\x01\x10\x03\x18\x02\x20\x01\x28\x09"
            "\x7a\x02"
            "ab"s);
  const c::Bytes wire = Received(message);
  EXPECT_EQ(std::get<c::Segment>(DecodeFrame(wire).value().body).bytes.data(),
            wire.data() + wire.size() - 2);
}

TEST(FrameCodecTest, ARowSurvivesACutAnywhereAndNeverATruncation) {
  const auto shared = std::make_shared<const c::Descriptor>(WithEveryField());
  const c::Row row = {{.key = -5},
                      {shared, shared, std::make_shared<const c::Descriptor>()},
                      c::Bytes::Adopt("inputs"),
                      11,
                      2};
  const c::Bytes wire = Received(EncodeFrame({1, 2, row}));
  for (int64_t cut = 1; cut < wire.size(); ++cut) {
    const c::Bytes tail = wire.Slice(cut, wire.size() - cut).Copy();
    c::Bytes pieces = wire.Slice(0, cut);
    pieces.Append(tail.pieces().front());
    const c::Row back = std::get<c::Row>(DecodeFrame(pieces).value().body);
    ASSERT_EQ(back.descriptors.size(), 3);
    EXPECT_TRUE(*back.descriptors[0] == *shared &&
                back.descriptors[1] == back.descriptors[0]);
    EXPECT_TRUE(*back.descriptors[2] == c::Descriptor() &&
                back.instance == row.instance);
    EXPECT_EQ(std::tuple(TextOf(*back.inputs), back.credit, back.latest),
              std::tuple("inputs", 11, 2));
    // Cut just before its data, it is a whole message without any.
    const std::optional<c::Frame> truncated = DecodeFrame(wire.Slice(0, cut));
    EXPECT_TRUE(!truncated ||
                std::get<c::Row>(truncated->body).inputs->size() == 0)
        << cut;
  }
}

TEST(FrameCodecTest, ARowWithNoSuchLatestReplicaIsMalformed) {
  const c::Row row = {.descriptors = {std::make_shared<const c::Descriptor>()},
                      .latest = 1};
  EXPECT_FALSE(DecodeFrame(Received(EncodeFrame({1, 2, row}))));
}

TEST(FrameCodecTest, ErrorsKeepTheirRanksAndTheirCause) {
  const absl::Status cause =
      c::Fault(absl::StatusCode::kUnavailable, "died", {7});
  const absl::Status error = c::Carrying(
      c::Fault(absl::StatusCode::kCancelled, "gave up", {0, 2}), cause);
  EXPECT_EQ(RoundTrip(c::Break{error}).error, error);
  RoundTrip(c::Heard{});
  const c::Departure left =
      RoundTrip(c::Departure{2, "left\x1b", true, error, true, cause});
  EXPECT_EQ(std::tuple(left.rank, left.event, left.orderly, left.error,
                       left.broken, left.cause),
            std::tuple(2, "left\\x1b", true, error, true, cause));
  const c::Refusal refusal = RoundTrip(c::Refusal{cause, 4});
  EXPECT_EQ(std::tuple(refusal.error, refusal.parent_calls),
            std::tuple(cause, 4));
  EXPECT_EQ(RoundTrip(c::SendAck{1, cause}).error, cause);
}

TEST(FrameCodecTest, AbsentValuesDifferFromZeros) {
  const auto send = std::make_shared<const c::Descriptor>();
  EXPECT_FALSE(RoundTrip(c::SendRequest{1, 0, send}).input);
  EXPECT_TRUE(RoundTrip(c::SendRequest{1, 0, send, c::Bytes()}).input);
  for (const c::NcclVote::CallId& call :
       {c::NcclVote::CallId{}, {{.key = 0}}, {{.number = 8}, 0}}) {
    EXPECT_TRUE(RoundTrip(c::NcclVote{call, 5}).call == call);
    EXPECT_TRUE(RoundTrip(c::StallQuery{1, call.instance}).instance ==
                call.instance);
  }
}

TEST(FrameCodecTest, AStallReportKeepsWhoWaitsForWhom) {
  using testing::ElementsAre;
  using testing::FieldsAre;
  using For = c::StallReport::Wait::For;
  const absl::Status told = absl::UnavailableError("gone");
  const absl::Duration second = absl::Seconds(1);
  const c::StallReport report = RoundTrip(c::StallReport{
      6,
      {{c::WorldRank{3},
        true,
        "call",
        "stall",
        8,
        {{9, {.key = 2}, "in recv", For::kAnyOf, {0, 4}, true, second}},
        told,
        {"last"},
        2 * second,
        true,
        {"place"}}},
      true});
  EXPECT_THAT(
      report.replicas,
      ElementsAre(FieldsAre(
          c::WorldRank{3}, true, "call", "stall", 8,
          ElementsAre(FieldsAre(9, c::Instance{.key = 2}, "in recv",
                                For::kAnyOf, ElementsAre(0, 4), true, second)),
          told, ElementsAre("last"), 2 * second, true, ElementsAre("place"))));
  EXPECT_EQ(std::tuple(report.id, report.no_such_group), std::tuple(6, true));
}

class ResolverCodecTest : public testing::Test {
 protected:
  const cluster::ClusterSpec spec_ = {
      .workers = {{{"worker", 0}}, {{"worker", 1}}}};
  const cluster::Member member_ = {
      1,        99, 1, 3, 4, "node-b", 4711, cluster::GpuInfo{2, "bus", 23000},
      "trainer"};
  cluster::View view_ = {.group_key = 5,
                         .epoch = 6,
                         .members = {member_},
                         .committed = 7,
                         .tuning = {4096, 128},
                         .job = "run",
                         .run = 8,
                         .size = 4,
                         .min_size = 2};
};

TEST_F(ResolverCodecTest,
       AViewComesBackWholeUnlessItNamesNoWorkerOfTheCluster) {
  const auto view = std::get<0>(
      DecodeAnnouncement(Received(EncodeAnnouncement(
                             std::make_shared<const cluster::View>(view_))),
                         spec_)
          .value());
  EXPECT_THAT(*view, testing::FieldsAre(5, 6, view_.members, 7, view_.tuning,
                                        "run", 8, 4, 2));
  view_.members[0].worker = 2;
  EXPECT_FALSE(DecodeAnnouncement(
      Received(
          EncodeAnnouncement(std::make_shared<const cluster::View>(view_))),
      spec_));
}

TEST_F(ResolverCodecTest, AReportComesBackWholeButOnlyFromItsOwnWorker) {
  const cluster::Report report = {
      .devices = {1, {2}},
      .replicas = {
          {member_, true, 2, 6, 7, {{-8, 2}}, "run", {4, 2, 0, true}, {3}}}};
  const c::Bytes wire = Received(EncodeReport(report));
  EXPECT_TRUE(DecodeReport(wire, 1, spec_).value().replicas == report.replicas);
  EXPECT_FALSE(DecodeReport(wire, 0, spec_));
}

TEST_F(ResolverCodecTest, SoDoAStatusARejectionAndContacts) {
  const cluster::ClusterStatus status = {
      {1, 2}, {{"run", 3, "\n  nobody", {0}, {{-8, {0, 1}, {2, 2}}}, 5}}};
  EXPECT_TRUE(std::get<1>(DecodeAnnouncement(
                              Received(EncodeAnnouncement(status)), spec_)
                              .value()) == status);
  const cluster::Rejection rejection = {member_, absl::UnavailableError("no")};
  EXPECT_THAT(std::get<2>(DecodeAnnouncement(
                              Received(EncodeAnnouncement(rejection)), spec_)
                              .value()),
              testing::FieldsAre(member_, rejection.error));
  const std::vector<Contact> contacts = {
      {1, {{"10.0.0.2", 7070}, {"::1", 1}}, true}};
  EXPECT_TRUE(DecodeContacts(Received(EncodeContacts(contacts)), 2) ==
              contacts);
  EXPECT_TRUE(DecodeContacts(Received(EncodeContacts(contacts)), 1).empty());
}

}  // namespace
}  // namespace muster::server
