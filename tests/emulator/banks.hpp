// Counts the extra passes that shared memory's 32 banks would need.
// Lanes run one after another here, so a warp's instruction is pieced together afterwards: the
// nth time that each lane reaches one place in the code, between the same two block barriers.
namespace emulator {
struct Request { u32 bytes, addresses[32]; };  // 0 for a lane that takes no part
struct Site { u32 visits[32]; std::vector<Request> requests; };
std::map<std::tuple<int, const void*, int>, Site> sites;  // by warp, place and barrier round
bool counts_conflicts;

void note_access(const void* place, u32 address, u32 bytes) {
  Site& site = sites[{self / 32, place, block_barrier.round}];
  const u32 visit = site.visits[lane()]++;
  if (visit == site.requests.size()) site.requests.push_back({bytes});
  site.requests[visit].addresses[lane()] = address;
}

// A pass serves 128 bytes: 32 lanes of 4 bytes or fewer, 16 of 8 bytes, or 8 of 16 bytes.
u64 take_conflicts() {
  u64 conflicts = 0;
  for (const auto& [key, site] : std::exchange(sites, {}))
    for (const Request& request : site.requests)
      for (u32 lanes = 128 / max(request.bytes, 4u), first = 0; first < 32; first += lanes) {
        std::set<u32> words;  // lanes that want the same word share it
        for (u32 address : std::span(request.addresses + first, lanes))
          if (address) words.insert(address / 4);
        u32 depths[32] = {}, passes = 1;
        for (u32 word : words) passes = max(passes, ++depths[word % 32]);
        conflicts += passes - 1;
      }
  return conflicts;
}
}  // namespace emulator
