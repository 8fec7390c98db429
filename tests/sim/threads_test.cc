// The gRPC-free core on real threads, for ThreadSanitizer: the shared-memory
// channel with its sleeps, a team, and workers that hand each other borrowed
// memory.

#include <gtest/gtest.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "cluster/resolver/resolver.h"
#include "collectives/base/cpu_quota.h"
#include "collectives/base/errors.h"
#include "collectives/cpu/thread_pool.h"
#include "muster/error.h"
#include "proto/shm/local_channel.h"
#include "server/worker/node.h"
#include "tests/sim/memory_buffers.h"
#include "tests/sim/random.h"
#include "tests/sim/script.h"

namespace muster::sim {
namespace {

// No sleep lasts this long unless its wake-up was lost.
constexpr std::chrono::milliseconds kLostWakeUp = std::chrono::seconds(60);

// Mostly short, so that both sides often sleep, and now and then past the ring.
std::string DataOf(int record) {
  const size_t most = record % 200 == 199 ? 3 * proto::kRingBytes : 300;
  return std::string(Mix(record, 0) % most, static_cast<char>(record));
}

// The daemon's side, as in server/session/local_session.cc. It echoes each
// request.
void Echo(proto::Channel& channel, int socket) {
  proto::RingReader requests(channel.requests);
  proto::RingWriter replies(channel.replies);
  for (proto::Record record;;) {
    while (requests.Read(record) == proto::RingReader::Result::kRecord) {
      replies.Write(std::as_bytes(std::span(record.message)),
                    std::as_bytes(std::span(record.data)));
    }
    if (replies.Flush() || requests.writer_blocked()) {
      proto::LowerAndWake(channel.client_asleep, socket);
    }
    channel.daemon_asleep.store(1);
    if (!requests.CanRead() && !replies.CanFlush()) {
      pollfd watched = {.fd = socket, .events = POLLIN};
      ASSERT_EQ(poll(&watched, 1, kLostWakeUp.count()), 1);
      if (!proto::ReceiveNote(socket)) return;
    }
    channel.daemon_asleep.store(0);
  }
}

// The client's side, as in client/channel/local_channel.cc but with no
// spinning.
void Converse(proto::Channel& channel, int socket, int records, int in_flight) {
  proto::RingWriter requests(channel.requests);
  proto::RingReader replies(channel.replies);
  proto::Record record;
  for (int sent = 0, received = 0; received < records;) {
    for (; sent < records && sent < received + in_flight; ++sent) {
      const std::string message = absl::StrCat(sent);
      const std::string data = DataOf(sent);
      requests.Write(std::as_bytes(std::span(message)),
                     std::as_bytes(std::span(data)));
    }
    const bool flushed = requests.Flush();
    const bool read =
        replies.Read(record) == proto::RingReader::Result::kRecord;
    if (flushed || replies.writer_blocked()) {
      proto::LowerAndWake(channel.daemon_asleep, socket);
    }
    if (read) {
      ASSERT_EQ(record.message, absl::StrCat(received));
      ASSERT_TRUE(record.data == DataOf(received)) << received;
      ++received;
      continue;
    }
    channel.client_asleep.store(1);
    if (!replies.CanRead() && !requests.CanFlush()) {
      const auto start = std::chrono::steady_clock::now();
      proto::Areas none;
      ASSERT_TRUE(proto::SleepOn(socket, kLostWakeUp, none));
      ASSERT_TRUE(std::chrono::steady_clock::now() - start < kLostWakeUp);
    }
    channel.client_asleep.store(0);
  }
}

TEST(Threads, TheChannelLosesNoRecordAndNoWakeUp) {
  for (const int in_flight : {1, 500}) {
    // One mapping for both, since ThreadSanitizer knows memory by its address.
    const proto::Mapping memory(
        proto::CreateSharedMemory("channel", sizeof(proto::Channel)).get(),
        sizeof(proto::Channel));
    ASSERT_NE(memory.data(), nullptr);
    auto& channel = *reinterpret_cast<proto::Channel*>(memory.data());
    std::array<int, 2> ends = {};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), 0);
    const proto::UniqueFd daemon_end(ends[0]);
    const std::jthread daemon([&] { Echo(channel, daemon_end.get()); });
    const proto::UniqueFd client_end(ends[1]);
    Converse(channel, client_end.get(), /*records=*/5000, in_flight);
  }
}

TEST(Threads, ATeamRunsEachIndexOnceAndIsDoneWhenItReturns) {
  collectives::ThreadPool pool;
  for (int loop = 0; loop < 3000; ++loop) {
    std::vector<int> runs(Mix(loop, 0) % 40);
    pool.ForEach(std::ssize(runs), 1 + loop % 4, [&](int64_t index) {
      if (index % 8 == 0) std::this_thread::yield();
      ++runs[index];
    });
    ASSERT_EQ(runs, std::vector(runs.size(), 1));
  }
}

TEST(Threads, ATeamSharesTheWorkWhereThereIsASecondCore) {
  if (collectives::UsableCores() < 2) GTEST_SKIP();
  std::promise<void> second_ran;
  collectives::ThreadPool().ForEach(2, 2, [&](int64_t index) {
    if (index == 1) return second_ran.set_value();
    EXPECT_EQ(second_ran.get_future().wait_for(kLostWakeUp),
              std::future_status::ready);
  });
}

// A locked queue of work for one thread.
class Inbox {
 public:
  // An empty task ends Serve.
  void Post(std::function<void()> task) {
    const std::lock_guard lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

  void Serve(const std::function<void()>& after_each) {
    while (const std::function<void()> task = Take()) {
      task();
      after_each();
    }
  }

 private:
  std::function<void()> Take() {
    std::unique_lock lock(mutex_);
    posted_.wait(lock, [this] { return !tasks_.empty(); });
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
};

// Copies an error in full, as a link does. Copies of one status count their
// references inside Abseil's library, which ThreadSanitizer cannot see into.
void Unshare(absl::Status& error) {
  absl::Status copy(error.code(), error.message());
  error.ForEachPayload([&](absl::string_view name, const absl::Cord& value) {
    copy.SetPayload(name, absl::Cord(std::string(value)));
  });
  error = copy;
}

// A thread for each worker and one for the resolver. The clock stands still, so
// that nothing times out however slow the machine is.
class ThreadedCluster final : private cluster::Resolver::Outbox {
 public:
  static constexpr int kWorkers = 4;
  static constexpr int kDevices = 2;
  static constexpr int kSize = kWorkers * kDevices;
  static constexpr absl::Time kNow = absl::UnixEpoch();

  ThreadedCluster() : resolver_(Spec(), kIncarnation, *this) {
    for (int self = 0; self < kWorkers; ++self) {
      hosts_.emplace_back(*this, self);
    }
    for (int self = 0; self < kWorkers; ++self) {
      Post(self, [self](server::Node& node) {
        node.OnResolverUp();
        for (int peer = 0; peer < kWorkers; ++peer) {
          if (peer != self) node.OnLinksUp(peer, kIncarnation);
        }
      });
    }
    threads_.emplace_back([this] { resolver_inbox_.Serve([] {}); });
    for (Host& host : hosts_) {
      threads_.emplace_back([&host] {
        host.inbox.Serve([&host] {
          while (host.node.Advance(kNow)) {
          }
        });
      });
    }
  }

  ~ThreadedCluster() override {
    resolver_inbox_.Post(nullptr);
    for (Host& host : hosts_) host.inbox.Post(nullptr);
  }

  void Post(int worker, std::function<void(server::Node&)> task) {
    Host& host = hosts_[worker];
    host.inbox.Post([&host, task = std::move(task)] { task(host.node); });
  }

 private:
  static constexpr uint64_t kIncarnation = 1;

  struct Host final : server::Network {
    Host(ThreadedCluster& owner, int index)
        : all(owner),
          self(index),
          node({Spec(), index, kIncarnation, kDevices}, *this) {}

    void Send(collectives::WorkerId id, collectives::Frame frame) override {
      const int to = ToInt(id);
      if (auto* broke = std::get_if<collectives::Break>(&frame.body)) {
        Unshare(broke->error);
      } else if (auto* left =
                     std::get_if<collectives::Departure>(&frame.body)) {
        Unshare(left->error);
        Unshare(left->cause);
      } else if (auto* ack = std::get_if<collectives::SendAck>(&frame.body)) {
        Unshare(ack->error);
      }
      all.Post(to, [from = self,
                    frame = std::move(frame)](server::Node& peer) mutable {
        peer.OnFrame(from, kIncarnation, std::move(frame), kNow);
      });
    }
    void SendReport(const cluster::Report& report) override {
      all.resolver_inbox_.Post(
          [this, report] { all.resolver_.OnReport(self, report, kNow); });
    }
    void Log(absl::string_view /*message*/) override {}
    void ResetLinks(int /*worker*/) override { ADD_FAILURE(); }
    void DialData(int /*worker*/) override { ADD_FAILURE(); }
    void DropWaiting(int /*worker*/, uint64_t /*job*/) override {}
    void ResetResolverLink() override { ADD_FAILURE(); }

    ThreadedCluster& all;
    const int self;
    server::Node node;
    Inbox inbox;
  };

  static cluster::ClusterSpec Spec() {
    cluster::ClusterSpec spec;
    for (int worker = 0; worker < kWorkers; ++worker) {
      spec.workers.push_back({{"worker", worker}, {"host", 1}});
    }
    spec.tuning = {.segment_bytes = 128, .inline_bytes = 1024};
    return spec;
  }

  void Announce(int to, cluster::Announcement news) override {
    Post(to, [news = std::move(news)](server::Node& node) {
      node.OnAnnouncement(news, kNow);
    });
  }
  void Disconnect(int /*worker*/) override { ADD_FAILURE(); }

  cluster::Resolver resolver_;
  Inbox resolver_inbox_;
  std::deque<Host> hosts_;
  std::vector<std::jthread> threads_;
};

// Its own thread calls it, but for the listener's methods.
class ThreadedReplica final : private server::Listener {
 public:
  using Result = std::future<absl::StatusOr<collectives::Bytes>>;

  ThreadedReplica(ThreadedCluster& cluster, int rank)
      : cluster_(cluster), rank_(rank) {}

  // Attaches the first time, and reforms after that.
  void Join(int epoch) {
    Post([this, epoch](server::Node& node) {
      if (epoch > 1) {
        return node.JobOf(device()).Reform(device(), {}, kNow);
      }
      const server::AttachRequest request = {absl::StrCat("cpu:", device())};
      EXPECT_TRUE(node.Attach(request, *this, kNow).device.ok());
    });
    joined_.Serve([] {});
  }

  Result Submit(const Operation& operation) {
    auto result =
        std::make_shared<std::promise<absl::StatusOr<collectives::Bytes>>>();
    Result future = result->get_future();
    Post([this,
          call = MemoryBuffers::Submit(operation, rank_, [result](auto end) {
            // Ranks share one error, and ThreadSanitizer cannot see
            // Abseil count its references. So each gets a copy of its
            // own.
            if (!end.ok()) {
              end = collectives::Fault(end.status().code(),
                                       end.status().message(),
                                       RanksAtFault(end.status()));
            }
            result->set_value(std::move(end));
          })](server::Node& node) {
      node.JobOf(device()).Submit(device(), call, kNow);
    });
    return future;
  }

  void Abort() {
    Post([this](server::Node& node) {
      node.JobOf(device()).Abort(device(), 0, "", kNow);
    });
  }

 private:
  static constexpr absl::Time kNow = ThreadedCluster::kNow;

  void OnJoined(const absl::StatusOr<server::JoinResult>& result) override {
    EXPECT_TRUE(result.ok() && result->rank == rank_);
    joined_.Post(nullptr);
  }
  void OnWaiting(absl::string_view /*message*/) override {}

  int device() const { return rank_ % ThreadedCluster::kDevices; }
  void Post(std::function<void(server::Node&)> task) {
    cluster_.Post(rank_ / ThreadedCluster::kDevices, std::move(task));
  }

  ThreadedCluster& cluster_;
  const int rank_;
  Inbox joined_;
};

void ExpectRight(const Operation& operation, int rank,
                 const absl::StatusOr<collectives::Bytes>& output) {
  EXPECT_EQ(RanksAtFault(output.status()), operation.Culprits());
  if (!operation.Culprits().empty()) return;
  ASSERT_TRUE(output.ok()) << output.status();
  EXPECT_TRUE(ToValues(*output) == operation.ResultOf(rank));
}

// Each epoch ends with an abort by another rank, in the midst of transfers.
void Train(ThreadedReplica& replica, int rank) {
  constexpr int kSteps = 10;
  for (int epoch = 1; epoch < ThreadedCluster::kSize; ++epoch) {
    replica.Join(epoch);
    for (int step = 1; step <= kSteps; ++step) {
      Script script = RandomScript(Mix(epoch, step), ThreadedCluster::kSize,
                                   /*most_length=*/600);
      std::erase_if(script.operations, [rank](const Operation& operation) {
        return !operation.Concerns(rank);
      });
      std::vector<ThreadedReplica::Result> results;
      results.reserve(script.operations.size());
      for (const Operation& operation : script.operations) {
        results.push_back(replica.Submit(operation));
      }
      const bool aborts = step == kSteps && rank == epoch;
      if (aborts) {
        if (!results.empty()) results.front().wait();
        replica.Abort();
      }
      for (size_t i = 0; i < results.size(); ++i) {
        const absl::StatusOr<collectives::Bytes> output = results[i].get();
        // The abort may catch those that are still in the step before.
        if (step >= kSteps - 1 && absl::IsCancelled(output.status())) continue;
        ExpectRight(script.operations[i], rank, output);
      }
    }
    const absl::Status error = replica.Submit({}).get().status();
    EXPECT_TRUE(absl::IsCancelled(error)) << error;
    EXPECT_EQ(RanksAtFault(error), std::vector<int>{epoch});
  }
}

TEST(Threads, WorkersShareFramesThroughAbortsAndReforms) {
  std::deque<ThreadedReplica> replicas;  // They outlive the workers' threads.
  ThreadedCluster cluster;
  std::vector<std::jthread> threads;
  threads.reserve(ThreadedCluster::kSize);
  for (int rank = 0; rank < ThreadedCluster::kSize; ++rank) {
    threads.emplace_back(Train, std::ref(replicas.emplace_back(cluster, rank)),
                         rank);
  }
}

}  // namespace
}  // namespace muster::sim
